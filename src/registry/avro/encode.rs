//! JSON to Avro's binary encoding. It takes the plain JSON that is printed, and Avro's own, which names a union's branch.

use std::collections::HashSet;

use serde_json::Value;

use super::numbers::{literal, parse_exactly, unscaled};
use super::{Avro, Decimal, Field, Type, TypeId};
use crate::limits::{MAX_DECODED_BYTES, MAX_DEPTH, MAX_SCHEMA_BYTES, Steps};
use crate::wire::{read_long, write_long};

struct Encoder<'a> {
    types: &'a [Type],
    out: &'a mut Vec<u8>,
    steps: Steps,
    /// A default may have fields that its record lacks, and gives a decimal as its bytes.
    is_default: bool,
}

/// `size` is that of a fixed type.
fn bytes_of(value: &Value, decimal: Option<Decimal>, size: Option<usize>) -> Option<Vec<u8>> {
    let Some(decimal) = decimal else {
        let bytes: Vec<u8> = value
            .as_str()?
            .chars()
            .map(|it| it.try_into().ok())
            .collect::<Option<_>>()?;
        return size.is_none_or(|it| it == bytes.len()).then_some(bytes);
    };
    let integer = value.as_i64().map(|it| it.to_string());
    let number = unscaled(
        literal(value).or(value.as_str()).or(integer.as_deref())?,
        decimal,
    )?;
    let sign = if number[0] >= 0x80 { 0xff } else { 0 };
    let needless = number
        .windows(2)
        .take_while(|it| it[0] == sign && (it[1] ^ sign) < 0x80)
        .count();
    let padding = size
        .map_or(Some(0), |it| it.checked_sub(16 - needless))
        .filter(|it| *it < MAX_SCHEMA_BYTES)?;
    Some([&vec![sign; padding], &number[needless..]].concat())
}

impl Avro {
    pub fn encode(&self, json: &str, out: &mut Vec<u8>) -> Result<(), String> {
        let start = out.len();
        let mut encoder = Encoder {
            types: &self.types,
            out,
            steps: Steps::for_record(json.len()),
            is_default: false,
        };
        encoder.value(self.root, &parse_exactly(json)?, 0)?;
        if self.is_raw() {
            let mut bytes = &out[start..];
            read_long(&mut bytes);
            let end = out.len() - bytes.len();
            out.drain(start..end);
        }
        Ok(())
    }

    pub fn check_defaults(&self) -> Result<(), String> {
        let mut encoder = Encoder {
            types: &self.types,
            out: &mut Vec::new(),
            steps: Steps::new(2_000_000),
            is_default: true,
        };
        for of in &self.types[self.first_own..] {
            let Type::Record(_, fields) = of else {
                continue;
            };
            for (field, default) in fields
                .iter()
                .filter_map(|it| Some((it, it.default.as_ref()?)))
            {
                encoder.out.clear();
                encoder.value(field.of, default, 0).map_err(|it| {
                    format!(
                        "the default of {}.{} is invalid: {it}",
                        of.name(),
                        field.name
                    )
                })?;
            }
        }
        Ok(())
    }
}

impl Encoder<'_> {
    fn put_bytes(&mut self, bytes: &[u8]) {
        self.steps.take(bytes.len() / 16);
        write_long(bytes.len() as i64, self.out);
        self.out.extend(bytes);
    }

    fn value(&mut self, of: TypeId, value: &Value, depth: usize) -> Result<(), String> {
        if depth > 2 * MAX_DEPTH || !self.steps.take(1) || self.out.len() > 4 * MAX_DECODED_BYTES {
            return Err("it is nested too deeply, or has too many values".into());
        }
        let (of, float) = (&self.types[of], || {
            let typed = literal(value)
                .and_then(|it| it.parse().ok())
                .filter(|it: &f64| it.is_finite());
            typed.or(value.as_f64()).or_else(|| {
                value
                    .as_str()?
                    .parse()
                    .ok()
                    .filter(|it: &f64| !it.is_finite())
            })
        });
        match (of, value) {
            (Type::Null, Value::Null) => {}
            (Type::Boolean, &Value::Bool(it)) => self.out.push(it.into()),
            (Type::Int, _)
                if let Some(it) = value.as_i64().filter(|&it| i32::try_from(it).is_ok()) =>
            {
                write_long(it, self.out)
            }
            (Type::Long, _) if let Some(it) = value.as_i64() => write_long(it, self.out),
            (Type::Float, _)
                if let Some(it) = float()
                    .filter(|&it| self.is_default || it.is_finite() == (it as f32).is_finite()) =>
            {
                self.out.extend((it as f32).to_le_bytes())
            }
            (Type::Double, _) if let Some(it) = float() => self.out.extend(it.to_le_bytes()),
            (Type::String, Value::String(it)) => self.put_bytes(it.as_bytes()),
            (&Type::Bytes(decimal), _)
                if let Some(it) = bytes_of(value, decimal.filter(|_| !self.is_default), None) =>
            {
                self.put_bytes(&it)
            }
            (&Type::Fixed { size, decimal, .. }, _)
                if let Some(it) =
                    bytes_of(value, decimal.filter(|_| !self.is_default), Some(size)) =>
            {
                self.steps.take(size / 16);
                self.out.extend(it);
            }
            (
                Type::Bytes(Some(it))
                | Type::Fixed {
                    decimal: Some(it), ..
                },
                _,
            ) if !self.is_default => {
                let (value, Decimal { precision, scale }) = (
                    literal(value).map_or_else(|| value.to_string(), Into::into),
                    it,
                );
                return Err(format!(
                    "{value:.60} is not a decimal of precision {precision} and scale {scale}"
                ));
            }
            (Type::Enum { symbols, .. }, _)
                if let Some(it) = symbols.iter().position(|it| value == it) =>
            {
                write_long(it as i64, self.out)
            }
            (Type::Union(branches), _) => self.union(branches, value, depth)?,
            _ if let Some(number) = literal(value) => {
                return Err(format!("{number:.60} is not of the type {}", of.name()));
            }
            (&Type::Array(of), Value::Array(items)) => {
                self.block(of, items.iter().map(|it| (None, it)), depth)?
            }
            (&Type::Map(of), Value::Object(entries)) => {
                self.block(of, entries.iter().map(|(key, it)| (Some(key), it)), depth)?
            }
            (Type::Record(_, fields), Value::Object(_)) => self.record(fields, value, depth)?,

            (_, Value::Array(_) | Value::Object(_)) => {
                return Err(format!(
                    "an array or an object is not of the type {}",
                    of.name()
                ));
            }
            (_, Value::String(text)) => {
                return Err(format!(
                    "{:?} is not of the type {}",
                    format!("{text:.60}"),
                    of.name()
                ));
            }
            _ => return Err(format!("{value} is not of the type {}", of.name())),
        }
        Ok(())
    }

    fn block<'v>(
        &mut self,
        of: TypeId,
        items: impl ExactSizeIterator<Item = (Option<&'v String>, &'v Value)>,
        depth: usize,
    ) -> Result<(), String> {
        if items.len() > 0 {
            write_long(items.len() as i64, self.out);
        }
        for (key, item) in items {
            key.inspect(|it| self.put_bytes(it.as_bytes()));
            self.value(of, item, depth + 1)?;
        }
        self.out.push(0);
        Ok(())
    }

    fn record(&mut self, fields: &[Field], value: &Value, depth: usize) -> Result<(), String> {
        self.steps.take(fields.len());
        let names = HashSet::<_>::from_iter(fields.iter().map(|it| &it.name));
        if let Some(unknown) = value
            .as_object()
            .into_iter()
            .flat_map(|it| it.keys())
            .find(|it| !self.is_default && !names.contains(it))
        {
            return Err(format!("the schema has no field {unknown:?}"));
        }
        for Field {
            name, default, of, ..
        } in fields
        {
            let given = value
                .get(name)
                .or(default.as_ref())
                .ok_or_else(|| format!("the field {name} is missing, and has no default"))?;
            let was_default = self.is_default;
            self.is_default |= value.get(name).is_none();
            let outcome = self.value(*of, given, depth + 1);
            self.is_default = was_default;
            outcome.map_err(|it| {
                if depth < 8 {
                    format!("{name}: {it}")
                } else {
                    it
                }
            })?;
        }
        Ok(())
    }

    fn branch(
        &mut self,
        index: usize,
        of: TypeId,
        value: &Value,
        depth: usize,
    ) -> Result<(), String> {
        let start = self.out.len();
        write_long(index as i64, self.out);
        self.value(of, value, depth + 1)
            .inspect_err(|_| self.out.truncate(start))
    }

    /// The branch that is named, or else the first that fits. An object must fit only one, since records that have the same
    /// fields may well mean different things.
    fn union(&mut self, branches: &[TypeId], value: &Value, depth: usize) -> Result<(), String> {
        let (types, mut problem) = (self.types, "a union has no branch".to_owned());
        let only = value
            .as_object()
            .filter(|it| it.len() == 1)
            .and_then(|it| it.iter().next());
        let named = only.and_then(|(name, inner)| {
            Some((
                branches.iter().position(|&it| types[it].name() == name)?,
                inner,
            ))
        });
        if let Some((index, inner)) = named
            && self.branch(index, branches[index], inner, depth).is_ok()
        {
            return Ok(());
        }
        let (mut fitting, mut order) = (None, Vec::from_iter(branches.iter().copied().enumerate()));
        // A number may be given as a string, but not where the union has a string too.
        order.sort_by_key(|it| value.is_string() && types[it.1].json_kind() == "number");
        for (index, of) in order {
            match (self.branch(index, of, value, depth), fitting) {
                (Ok(()), _)
                    if self.is_default || !value.is_object() || literal(value).is_some() =>
                {
                    return Ok(());
                }
                (Ok(()), None) => fitting = Some(types[of].name()),
                (Ok(()), Some(first)) => {
                    return Err(format!(
                        "it fits both {first} and {}: name one, as in {{{first:?}: ...}}",
                        types[of].name()
                    ));
                }
                (Err(_), _) if index > 0 && matches!(types[of], Type::Null) => {}
                (Err(cause), _) => problem = cause,
            }
        }
        fitting.map(drop).ok_or(problem)
    }
}
