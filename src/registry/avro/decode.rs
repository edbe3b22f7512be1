//! Avro's binary encoding to plain JSON, in which a decimal is a number, and a union is the value of its branch unless
//! another branch would look the same.

use std::fmt::{Display, Write};

use serde_json::Value;

use super::{Avro, Decimal, Type, TypeId};
use crate::limits::{MAX_DECODED_BYTES, MAX_DEPTH, Steps};
use crate::wire::read_long;

/// The digits that an `i128` has.
pub(super) const MAX_SCALE: usize = 38;
const CUT_SHORT: &str = "it ends too early";

struct Decoder<'a> {
    types: &'a [Type],
    input: &'a [u8],
    /// Without it, the input is only checked.
    json: Option<&'a mut String>,
    steps: Steps,
}

fn decimal(bytes: &[u8], scale: usize) -> Option<String> {
    let sign = -i128::from(*bytes.first()? >= 0x80);
    let number = bytes.iter().try_fold(sign, |number, &byte| {
        number.checked_mul(256)?.checked_add(byte.into())
    })?;
    let digits = format!(
        "{:0width$}",
        number.unsigned_abs(),
        width = (scale <= MAX_SCALE).then_some(scale + 1)?
    );
    let (whole, fraction) = digits.split_at(digits.len() - scale);
    Some(
        [
            if number < 0 { "-" } else { "" },
            whole,
            if scale > 0 { "." } else { "" },
            fraction,
        ]
        .concat(),
    )
}

impl Avro {
    pub fn decode(&self, payload: &[u8], json: Option<&mut String>) -> Result<(), String> {
        let mut decoder = Decoder {
            types: &self.types,
            input: payload,
            json,
            steps: Steps::for_record(payload.len()),
        };
        if let (true, &Type::Bytes(decimal)) = (self.is_raw(), &self.types[self.root]) {
            decoder.put_bytes(payload, decimal);
            return Ok(());
        }
        decoder.value(self.root, 0)?;
        match decoder.input.len() {
            0 => Ok(()),
            left => Err(format!("{left} bytes follow its end")),
        }
    }
}

impl<'a> Decoder<'a> {
    #[inline]
    fn put(&mut self, text: impl Display) {
        if let Some(json) = &mut self.json {
            let _ = write!(json, "{text}");
        }
    }

    #[inline]
    fn put_text(&mut self, text: &str) {
        if self.json.is_some() {
            self.put(Value::from(text));
        }
    }

    /// JSON has no word for what is not finite.
    fn put_float(&mut self, number: impl Display + Into<f64> + Copy) {
        match number.into().is_finite() {
            true => self.put(number),
            false => self.put(format_args!("\"{number}\"")),
        }
    }

    /// As in Avro's JSON encoding, each byte is the character with its number.
    fn put_bytes(&mut self, bytes: &[u8], of: Option<Decimal>) {
        if self.json.is_some() {
            match of.and_then(|it| decimal(bytes, it.scale)) {
                Some(number) => self.put(number),
                None => self.put_text(&String::from_iter(bytes.iter().map(|&it| char::from(it)))),
            }
        }
    }

    fn long(&mut self) -> Result<i64, &'static str> {
        read_long(&mut self.input).ok_or(CUT_SHORT)
    }

    fn take(&mut self, count: usize) -> Result<&'a [u8], &'static str> {
        self.input.split_off(..count).ok_or(CUT_SHORT)
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N], &'static str> {
        self.take(N)?.try_into().map_err(|_| CUT_SHORT)
    }

    fn bytes(&mut self) -> Result<&'a [u8], &'static str> {
        let length = self
            .long()?
            .try_into()
            .map_err(|_| "a length is negative")?;
        self.take(length)
    }

    fn string(&mut self) -> Result<(), &'static str> {
        let text = str::from_utf8(self.bytes()?).map_err(|_| "a string is not UTF-8")?;
        self.put_text(text);
        Ok(())
    }

    fn choice<T>(&mut self, all: &'a [T]) -> Result<&'a T, String> {
        let index = self.long()?;
        let found = usize::try_from(index).ok().and_then(|it| all.get(it));
        found.ok_or_else(|| format!("a union or an enum has no index {index}"))
    }

    fn value(&mut self, of: TypeId, depth: usize) -> Result<(), String> {
        if depth > 2 * MAX_DEPTH
            || !self.steps.take(1)
            || self
                .json
                .as_ref()
                .is_some_and(|it| it.len() > MAX_DECODED_BYTES)
        {
            return Err("it is nested too deeply, or has too many values".into());
        }
        match &self.types[of] {
            Type::Null => self.put("null"),
            Type::Boolean => match self.array()? {
                [byte @ (0 | 1)] => self.put(byte == 1),
                _ => return Err("a boolean is neither 0 nor 1".into()),
            },
            Type::Int => i32::try_from(self.long()?)
                .map(|it| self.put(it))
                .map_err(|_| "an int has over 32 bits")?,
            Type::Long => self.long().map(|it| self.put(it))?,
            Type::Float => self
                .array()
                .map(|it| self.put_float(f32::from_le_bytes(it)))?,
            Type::Double => self
                .array()
                .map(|it| self.put_float(f64::from_le_bytes(it)))?,
            Type::Bytes(decimal) => self.bytes().map(|it| self.put_bytes(it, *decimal))?,
            Type::Fixed { size, decimal, .. } => {
                self.take(*size).map(|it| self.put_bytes(it, *decimal))?
            }
            Type::String => self.string()?,
            Type::Enum { symbols, .. } => self.choice(symbols).map(|it| self.put_text(it))?,
            Type::Union(branches) => self.union(branches, depth)?,
            Type::Array(items) => self.blocks(*items, false, depth)?,
            Type::Map(values) => self.blocks(*values, true, depth)?,
            Type::Record(_, fields) => {
                self.put('{');
                for (place, field) in fields.iter().enumerate() {
                    self.put(if place > 0 { "," } else { "" });
                    self.put_text(&field.name);
                    self.put(':');
                    self.value(field.of, depth + 1).map_err(|it| {
                        if depth < 8 {
                            format!("{}: {it}", field.name)
                        } else {
                            it
                        }
                    })?;
                }
                self.put('}');
            }
        }
        Ok(())
    }

    fn union(&mut self, branches: &'a [TypeId], depth: usize) -> Result<(), String> {
        let (types, &of) = (self.types, self.choice(branches)?);
        let is_alike =
            |&other: &TypeId| other != of && types[other].json_kind() == types[of].json_kind();
        let is_named = self.json.is_some() && branches.iter().any(is_alike);
        if is_named {
            self.put('{');
            self.put_text(types[of].name());
            self.put(':');
        }
        self.value(of, depth + 1)?;
        self.put(if is_named { "}" } else { "" });
        Ok(())
    }

    fn blocks(&mut self, of: TypeId, is_map: bool, depth: usize) -> Result<(), String> {
        self.put(if is_map { '{' } else { '[' });
        let mut separator = "";
        while let count = self.long()?
            && count != 0
        {
            if count < 0 {
                let _block_bytes = self.long()?;
            }
            for _ in 0..count.unsigned_abs() {
                self.put(std::mem::replace(&mut separator, ","));
                if is_map {
                    self.string()?;
                    self.put(':');
                }
                self.value(of, depth + 1)?;
            }
        }
        self.put(if is_map { '}' } else { ']' });
        Ok(())
    }
}
