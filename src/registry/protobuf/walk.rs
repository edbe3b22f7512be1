//! Checks a message's bytes without building it. Built, a message can take hundreds of times its size.

use std::collections::{BTreeSet, HashMap};

use prost_reflect::prost::encoding::{
    DecodeContext, WireType, decode_key, decode_varint, skip_field,
};
use prost_reflect::{FieldDescriptor, Kind, MessageDescriptor, Syntax};

/// As in Protobuf's own decoders.
const MAX_DEPTH: usize = 100;
/// What a `DynamicMessage` takes for a message's map of fields, and for each value, with room for its list to grow.
const MESSAGE_BYTES: usize = 1024;
const VALUE_BYTES: usize = 192;
const CUT_SHORT: &str = "it ends too early";

#[derive(Default)]
struct Walk {
    built_bytes: usize,
    /// By a proto2 message's name. It may have thousands of other fields, and occur thousands of times.
    required: HashMap<String, BTreeSet<u32>>,
}

/// Returns an estimate of the memory that building the message and printing it would take.
pub(super) fn check(message: &MessageDescriptor, mut input: &[u8]) -> Result<usize, String> {
    let mut walk = Walk {
        built_bytes: input.len(),
        ..Walk::default()
    };
    walk.message(message, &mut input, None, 0)
        .map(|()| walk.built_bytes)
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
        // The content of an `Any` is built when it is printed, and may have a message in every two bytes.
        let is_any = message.full_name() == "google.protobuf.Any";
        self.built_bytes += MESSAGE_BYTES * if is_any { 1 + input.len() / 2 } else { 1 };
        let mut missing = self.required_of(message);
        while group.is_some() || !input.is_empty() {
            let (number, wire_type) = decode_key(input).map_err(|it| it.to_string())?;
            self.built_bytes += VALUE_BYTES;
            if wire_type == WireType::EndGroup && group == Some(number) {
                break;
            }
            missing.remove(&number);
            let extension = || {
                message
                    .get_extension(number)
                    .map(|it| (it.kind(), it.is_group(), it.is_list()))
            };
            let known = message.get_field(number);
            match known
                .as_ref()
                .map(|it| (it.kind(), it.is_group(), it.is_list()))
                .or_else(extension)
            {
                Some(field) => self.field(field, (number, wire_type), input, depth),
                None => skip(wire_type, number, input),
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

    fn required_of(&mut self, message: &MessageDescriptor) -> BTreeSet<u32> {
        if message.parent_file().syntax() == Syntax::Proto3 {
            return BTreeSet::new();
        } else if let Some(known) = self.required.get(message.full_name()) {
            return known.clone();
        }
        let all = BTreeSet::from_iter(
            message
                .fields()
                .filter(FieldDescriptor::is_required)
                .map(|it| it.number()),
        );
        self.required
            .insert(message.full_name().into(), all.clone());
        all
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
