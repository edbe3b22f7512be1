//! Numbers as they are typed. JSON's parser rounds to a float, and a decimal may have 38 digits.

use serde::de::IgnoredAny;
use serde_json::Value;

use super::Decimal;
use super::decode::MAX_SCALE;
use crate::format::parse_json;

/// The only key of an object that stands for a number.
const KEY: &str = "\0number";

/// Each number that is no `i64` is kept as its [`literal`].
pub(super) fn parse_exactly(text: &str) -> Result<Value, String> {
    serde_json::from_str::<IgnoredAny>(text).map_err(|it| format!("it is not JSON: {it}"))?;
    let (mut marked, mut rest) = (String::with_capacity(text.len()), text);
    let (mut is_quoted, mut is_escaped) = (false, false);
    while let Some(first) = rest.chars().next() {
        is_quoted ^= first == '"' && !is_escaped;
        is_escaped = first == '\\' && !is_escaped;
        let is_number = !is_quoted && matches!(first, '-' | '0'..='9');
        let length = match is_number {
            true => rest
                .find(|it| !matches!(it, '-' | '+' | '.' | 'e' | 'E' | '0'..='9'))
                .unwrap_or(rest.len()),
            false => first.len_utf8(),
        };
        let token;
        (token, rest) = rest.split_at(length);
        match is_number && token.parse::<i64>().is_err() {
            true => marked.extend([r#"{"\u0000number":""#, token, r#""}"#]),
            false => marked.push_str(token),
        }
    }
    parse_json(&marked)
}

pub(super) fn literal(value: &Value) -> Option<&str> {
    value.get(KEY)?.as_str()
}

/// The number times ten to the scale, as 16 bytes. `None` unless it fits exactly.
pub(super) fn unscaled(text: &str, Decimal { precision, scale }: Decimal) -> Option<[u8; 16]> {
    let (mantissa, exponent) = text.split_once(['e', 'E']).unwrap_or((text, "0"));
    let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
    (scale <= MAX_SCALE && whole.ends_with(|it: char| it.is_ascii_digit())).then_some(())?;
    let all = [whole, fraction].concat();
    let number = match all.trim_end_matches('0') {
        "" | "-" => 0,
        digits => {
            let zeros =
                scale as i64 + i64::from(exponent.parse::<i32>().ok()?) + whole.len() as i64
                    - digits.len() as i64;
            digits
                .parse::<i128>()
                .ok()?
                .checked_mul(10i128.checked_pow(zeros.try_into().ok()?)?)?
        }
    };
    (number.unsigned_abs().to_string().len() <= precision).then(|| number.to_be_bytes())
}
