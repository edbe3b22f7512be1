//! Whether one file's messages can read another's, by Protobuf's rules for updating a message.

use std::collections::{BTreeSet, HashSet};

use prost_reflect::{FieldDescriptor, Kind, MessageDescriptor};

use super::{Protobuf, with_nested};
use crate::incompatibility::{Verdict, broken, require, within};

/// Kinds in one family have the same encoding.
fn family(kind: &Kind) -> &'static str {
    use Kind::*;
    match kind {
        Int32 | Int64 | Uint32 | Uint64 | Bool | Enum(_) => "varint",
        Sint32 | Sint64 => "zigzag",
        Fixed32 | Sfixed32 => "fixed32",
        Fixed64 | Sfixed64 => "fixed64",
        String | Bytes => "bytes",
        Float => "float",
        Double => "double",
        Message(_) => "message",
    }
}

impl Protobuf {
    pub fn can_read(&self, writer: &Self) -> Verdict {
        let (own, other) = (self.file.package_name(), writer.file.package_name());
        require(own == other, "PACKAGE_CHANGED", || {
            format!("the reader's package is {own:?}, and the writer's {other:?}")
        })?;
        let mut pairs = Vec::new();
        for written in with_nested(writer.file.messages()).into_iter().rev() {
            match self
                .file
                .parent_pool()
                .get_message_by_name(written.full_name())
            {
                Some(read) => pairs.push((read, written)),
                None => {
                    return within(
                        written.full_name(),
                        broken("MESSAGE_REMOVED", "the reader lacks this message"),
                    );
                }
            }
        }
        // Fields lead on to imported messages, which may have changed too.
        let mut seen = HashSet::new();
        while let Some((read, written)) = pairs.pop() {
            if seen.insert([&read, &written].map(|it| it.full_name().to_owned())) {
                within(
                    written.full_name(),
                    compare_messages(&read, &written, &mut pairs),
                )?;
            }
        }
        Ok(())
    }
}

fn oneof_of(field: &FieldDescriptor) -> Option<String> {
    field
        .containing_oneof()
        .filter(|it| !it.is_synthetic())
        .map(|it| it.name().into())
}

fn compare_messages(
    reader: &MessageDescriptor,
    writer: &MessageDescriptor,
    further: &mut Vec<(MessageDescriptor, MessageDescriptor)>,
) -> Verdict {
    let oneofs = HashSet::<_>::from_iter(reader.fields().filter_map(|it| oneof_of(&it)));
    for written in writer.fields() {
        let verdict = match reader.get_field(written.number()) {
            Some(read) => compare_fields(&read, &written, further),
            None if written.is_required() => broken(
                "REQUIRED_FIELD_REMOVED",
                "the reader lacks this required field",
            ),
            None => require(
                oneof_of(&written).is_none_or(|it| !oneofs.contains(&it)),
                "ONEOF_FIELD_REMOVED",
                || "the reader's oneof lacks this field".into(),
            ),
        };
        within(written.name(), verdict)?;
    }
    for read in reader.fields().filter(FieldDescriptor::is_required) {
        let is_written = writer
            .get_field(read.number())
            .is_some_and(|it| it.is_required());
        within(
            read.name(),
            require(is_written, "REQUIRED_FIELD_ADDED", || {
                "the reader requires this field, and the writer does not".into()
            }),
        )?;
    }
    for oneof in reader.oneofs() {
        // Fields that the writer may set together would replace each other.
        let written = oneof
            .fields()
            .filter_map(|it| writer.get_field(it.number()));
        let places = BTreeSet::from_iter(written.map(|it| oneof_of(&it).ok_or(it.number())));
        let rule = if places.iter().any(Result::is_ok) {
            "FIELD_MOVED_TO_EXISTING_ONEOF"
        } else {
            "MULTIPLE_FIELDS_MOVED_TO_ONEOF"
        };
        within(
            oneof.name(),
            require(places.len() < 2, rule, || {
                "the writer may set several of this oneof's fields at once".into()
            }),
        )?;
    }
    Ok(())
}

fn compare_fields(
    reader: &FieldDescriptor,
    writer: &FieldDescriptor,
    further: &mut Vec<(MessageDescriptor, MessageDescriptor)>,
) -> Verdict {
    let (read, written) = (reader.kind(), writer.kind());
    let describe = || {
        format!(
            "field {} is {read:?} for the reader, and {written:?} for the writer",
            reader.number()
        )
    };
    match (&read, &written) {
        (Kind::Message(one), Kind::Message(other)) => {
            require(
                reader.is_group() == writer.is_group(),
                "FIELD_KIND_CHANGED",
                describe,
            )?;
            require(
                one.full_name() == other.full_name() || (reader.is_map() && writer.is_map()),
                "FIELD_NAMED_TYPE_CHANGED",
                describe,
            )?;
            further.push((one.clone(), other.clone()));
            Ok(())
        }
        (Kind::Message(_), _) | (_, Kind::Message(_)) => broken("FIELD_KIND_CHANGED", describe()),
        _ => {
            require(
                family(&read) == family(&written),
                "FIELD_SCALAR_KIND_CHANGED",
                describe,
            )?;
            let keeps_label = reader.is_list() == writer.is_list() || family(&read) == "bytes";
            require(keeps_label, "FIELD_NUMERIC_LABEL_CHANGED", || {
                "a number is repeated in only one of the schemas".into()
            })
        }
    }
}
