//! Checks a message's bytes without building it. Built, a message can take hundreds of times its size.

use std::collections::{BTreeSet, HashMap};
use std::rc::Rc;

use prost_reflect::prost::encoding::{
    DecodeContext, WireType, decode_key, decode_varint, skip_field,
};
use prost_reflect::{ExtensionDescriptor, FieldDescriptor, Kind, MessageDescriptor, Syntax};

/// As in Protobuf's own decoders.
const MAX_DEPTH: usize = 100;
/// What a `DynamicMessage` takes for a message's map of fields, and for each value, with room for its list to grow.
const MESSAGE_BYTES: usize = 1024;
const VALUE_BYTES: usize = 192;
/// For each byte that is not walked, since every two may be a message.
const MOST_PER_BYTE: usize = MESSAGE_BYTES / 2;
const CUT_SHORT: &str = "it ends too early";

#[derive(Default)]
struct Walk {
    built_bytes: usize,
    any_bytes: usize,
    /// A decoder merges the occurrences of a field, so an `Any` may get its type from one and its content from another.
    has_partial_any: bool,
    /// By a proto2 message's name. It may have thousands of fields and extensions, and occur thousands of times.
    known: HashMap<String, Rc<Proto2>>,
}

#[derive(Default)]
struct Proto2 {
    required: BTreeSet<u32>,
    extensions: HashMap<u32, ExtensionDescriptor>,
}

/// Returns an estimate of the memory that building the message and printing it would take.
pub(super) fn check(message: &MessageDescriptor, mut input: &[u8]) -> Result<usize, String> {
    let mut walk = Walk {
        built_bytes: input.len(),
        ..Walk::default()
    };
    walk.message(message, &mut input, None, 0)?;
    Ok(walk.built_bytes + MOST_PER_BYTE * walk.any_bytes * usize::from(walk.has_partial_any))
}

fn delimited<'a>(input: &mut &'a [u8]) -> Result<&'a [u8], String> {
    let length = decode_varint(input).map_err(|_| CUT_SHORT)?;
    Ok(input.split_off(..length as usize).ok_or(CUT_SHORT)?)
}

fn skip(wire_type: WireType, number: u32, input: &mut &[u8]) -> Result<(), String> {
    skip_field(wire_type, number, input, DecodeContext::default()).map_err(|it| it.to_string())
}

impl Walk {
    /// A `group` ends with that number, and another message with its input.
    fn message(
        &mut self,
        message: &MessageDescriptor,
        input: &mut &[u8],
        group: Option<u32>,
        depth: usize,
    ) -> Result<(), String> {
        if depth > MAX_DEPTH {
            return Err("its messages nest too deeply".into());
        }
        self.built_bytes += MESSAGE_BYTES;
        if message.full_name() == "google.protobuf.Any" {
            self.content_of_any(message, input, depth);
        }
        let proto2 = self.proto2(message);
        let mut missing = proto2
            .as_ref()
            .map(|it| it.required.clone())
            .unwrap_or_default();
        while group.is_some() || !input.is_empty() {
            let (number, wire_type) = decode_key(input).map_err(|it| it.to_string())?;
            self.built_bytes += VALUE_BYTES;
            if wire_type == WireType::EndGroup && group == Some(number) {
                break;
            }
            missing.remove(&number);
            let extension = || {
                proto2
                    .as_ref()?
                    .extensions
                    .get(&number)
                    .map(|it| (it.kind(), it.is_group(), it.is_list()))
            };
            let known = message.get_field(number);
            match known
                .as_ref()
                .map(|it| (it.kind(), it.is_group(), it.is_list()))
                .or_else(extension)
            {
                Some(field) => self.field(field, (number, wire_type), input, depth),
                None => self.unknown(wire_type, number, input),
            }
            .map_err(|it| match known.filter(|_| depth < 8) {
                Some(field) => format!("{}: {it}", field.name()),
                None => it,
            })?;
        }
        match missing.first().and_then(|&it| message.get_field(it)) {
            Some(field) => Err(format!(
                "the required field {} is missing",
                field.full_name()
            )),
            None => Ok(()),
        }
    }

    fn proto2(&mut self, message: &MessageDescriptor) -> Option<Rc<Proto2>> {
        if message.parent_file().syntax() == Syntax::Proto3 {
            return None;
        } else if let Some(known) = self.known.get(message.full_name()) {
            return Some(known.clone());
        }
        let found = Rc::new(Proto2 {
            required: message
                .fields()
                .filter(FieldDescriptor::is_required)
                .map(|it| it.number())
                .collect(),
            extensions: message.extensions().map(|it| (it.number(), it)).collect(),
        });
        self.known.insert(message.full_name().into(), found.clone());
        Some(found)
    }

    fn unknown(
        &mut self,
        wire_type: WireType,
        number: u32,
        input: &mut &[u8],
    ) -> Result<(), String> {
        let before = input.len();
        skip(wire_type, number, input)?;
        if wire_type == WireType::StartGroup {
            self.built_bytes += MOST_PER_BYTE * (before - input.len());
        }
        Ok(())
    }

    /// It is built when it is printed, so it is counted. To other decoders it is only bytes, so it may be wrong.
    fn content_of_any(&mut self, any: &MessageDescriptor, mut input: &[u8], depth: usize) {
        let (bytes, mut fields) = (input.len(), [&[][..]; 2]);
        let mut walk = || -> Option<()> {
            while !input.is_empty() {
                let (number @ (1 | 2), WireType::LengthDelimited) = decode_key(&mut input).ok()?
                else {
                    return None;
                };
                fields[number as usize - 1] = delimited(&mut input).ok()?;
            }
            self.has_partial_any |= fields[0].is_empty() != fields[1].is_empty();
            let name = str::from_utf8(fields[0]).ok()?.rsplit('/').next()?;
            match any.parent_pool().get_message_by_name(name) {
                Some(inner) => self.message(&inner, &mut fields[1], None, depth + 1).ok(),
                None => Some(()),
            }
        };
        let is_walked = walk().is_some();
        self.has_partial_any |= !is_walked;
        (self.built_bytes, self.any_bytes) = (self.built_bytes + bytes, self.any_bytes + bytes);
    }

    fn field(
        &mut self,
        (kind, is_group, is_list): (Kind, bool, bool),
        (number, wire_type): (u32, WireType),
        input: &mut &[u8],
        depth: usize,
    ) -> Result<(), String> {
        let expected = if is_group {
            WireType::StartGroup
        } else {
            kind.wire_type()
        };
        match kind {
            // Decoders take a list of numbers packed or not.
            _ if is_list
                && !is_group
                && wire_type == WireType::LengthDelimited
                && expected != wire_type =>
            {
                let mut packed = delimited(input)?;
                while !packed.is_empty() {
                    self.built_bytes += VALUE_BYTES;
                    skip(expected, number, &mut packed)?;
                }
                Ok(())
            }
            _ if wire_type != expected => Err(format!(
                "its wire type is {wire_type:?}, and not {expected:?}"
            )),
            Kind::Message(inner) if is_group => {
                self.message(&inner, input, Some(number), depth + 1)
            }
            Kind::Message(inner) => self.message(&inner, &mut delimited(input)?, None, depth + 1),
            Kind::String => str::from_utf8(delimited(input)?)
                .map(drop)
                .map_err(|_| "a string is not UTF-8".into()),
            _ => skip(wire_type, number, input),
        }
    }
}
