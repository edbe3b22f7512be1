//! Clients' regular expressions, which must match a whole name.

use regex::bytes::{Regex, RegexBuilder};

const COMPILED_BYTES: usize = 1 << 20;

/// Fails with the reason why a pattern cannot be used.
pub fn check_regex(pattern: &str) -> Result<(), String> {
    // Compile the pattern alone first, or a stray parenthesis could pair with those that `whole_name` adds.
    let outcome = compile(&unquote(pattern)).and_then(|_| whole_name(pattern));
    outcome.map(drop).map_err(|error| {
        // The last line gives the cause. The others repeat the pattern, which may be long.
        let text = error.to_string();
        let cause = text.lines().last().unwrap_or_default();
        cause
            .trim_start_matches("error: ")
            .trim_end_matches('.')
            .into()
    })
}

pub fn whole_name(pattern: &str) -> Result<Regex, regex::Error> {
    compile(&format!("^(?:{})$", unquote(pattern)))
}

/// Topic names are ASCII, and other names are matched as bytes.
fn compile(pattern: &str) -> Result<Regex, regex::Error> {
    RegexBuilder::new(pattern)
        .unicode(false)
        .size_limit(COMPILED_BYTES)
        .build()
}

/// Rewrites `\Q…\E`, which Java's `Pattern.quote` produces and RE2 knows, but `regex` does not.
fn unquote(mut pattern: &str) -> String {
    let mut rewritten = String::new();
    while let Some((before, escaped)) = pattern.split_once('\\') {
        rewritten.push_str(before);
        pattern = if let Some(quoted) = escaped.strip_prefix('Q') {
            let (literal, rest) = quoted.split_once(r"\E").unwrap_or((quoted, ""));
            rewritten.push_str(&regex::escape(literal));
            rest
        } else {
            let (first, rest) = escaped.split_at(escaped.ceil_char_boundary(1));
            rewritten.extend(["\\", first]);
            rest
        };
    }
    rewritten + pattern
}
