//! Protobuf, compiled by `protox` from text or from a descriptor in base64.

mod bounded_json;
mod built_in;
mod compatibility;
mod layout;
mod names;
mod nesting;
mod opaque_any;
mod print;
mod walk;

use std::collections::HashMap;
use std::sync::OnceLock;

use base64::prelude::*;
use layout::layout;
use prost_reflect::prost::Message;
use prost_reflect::prost_types::FileDescriptorProto;
use prost_reflect::{DescriptorPool, DynamicMessage, FileDescriptor, MessageDescriptor};
use protox::Compiler;
use protox::file::{File, FileResolver};

use crate::format::{Source, Texts};
use crate::limits::{MAX_SCHEMA_BYTES, require_memory, require_size};
use crate::wire::{read_long, write_long};

/// What Confluent's registry calls a schema's own file. Clients rename it.
const OWN_NAME: &str = "default";

pub struct Protobuf {
    file: FileDescriptor,
    /// Made for the first record that needs it.
    with_opaque_any: OnceLock<Option<DescriptorPool>>,
}

/// It never reads a disk.
struct Files {
    own: File,
    sources: HashMap<String, String>,
}

impl FileResolver for Files {
    fn open_file(&self, name: &str) -> Result<File, protox::Error> {
        match self.sources.get(name) {
            _ if name == OWN_NAME => Ok(self.own.clone()),
            Some(text) => File::from_source(name, text),
            None => built_in::open(name),
        }
    }
}

fn compile(own: File, sources: &[Source]) -> Result<FileDescriptor, String> {
    names::check(own.file_descriptor_proto())?;
    let sources = sources
        .iter()
        .map(|it| (it.name.into(), it.text.into()))
        .collect();
    let mut compiler = Compiler::with_file_resolver(Files { own, sources });
    compiler.open_file(OWN_NAME).map_err(describe)?;
    Ok(compiler
        .descriptor_pool()
        .get_file_by_name(OWN_NAME)
        .expect("it has been compiled"))
}

/// An error's `Debug` has its line and column.
fn describe(error: protox::Error) -> String {
    match format!("{error:?}").replacen(&format!("{OWN_NAME}:"), "at ", 1) {
        text if text.ends_with("but found 'edition'") => {
            "editions are not supported, only proto2 and proto3".into()
        }
        text if text.contains("import '") && text.ends_with("' not found") => {
            text + " among the schema's references"
        }
        text => text,
    }
}

fn compile_text(text: &str, sources: &[Source]) -> Result<FileDescriptor, String> {
    nesting::check_text(text)?;
    compile(
        File::from_source(OWN_NAME, text).map_err(describe)?,
        sources,
    )
}

/// `None` if the text would not compile to the same records.
fn printed(file: &FileDescriptor, is_sorted: bool, sources: &[Source]) -> Option<String> {
    let text = print::print(file, is_sorted);
    // A longer text is refused for that.
    (text.len() > MAX_SCHEMA_BYTES || layout(&compile_text(&text, sources).ok()?) == layout(file))
        .then_some(text)
}

fn descriptor_to_text(mut bytes: Vec<u8>, sources: &[Source]) -> Result<String, String> {
    nesting::check_descriptor(&bytes)?;
    // A field that is given again replaces the first.
    bytes.extend(
        FileDescriptorProto {
            name: Some(OWN_NAME.into()),
            ..Default::default()
        }
        .encode_to_vec(),
    );

    let own = File::decode_file_descriptor_proto(&bytes[..]).map_err(|it| it.to_string())?;
    match own.file_descriptor_proto().syntax.as_deref() {
        None | Some("proto2" | "proto3") => printed(&compile(own, sources)?, false, sources)
            .ok_or_else(|| {
                "its descriptor cannot be written as a .proto file: register that file instead"
                    .into()
            }),
        Some(other) => Err(format!(
            "its syntax is {other:?}, and only proto2 and proto3 are supported"
        )),
    }
}

fn with_nested(messages: impl Iterator<Item = MessageDescriptor>) -> Vec<MessageDescriptor> {
    let own = messages.filter(|it| !it.is_map_entry());
    own.flat_map(|it| [vec![it.clone()], with_nested(it.child_messages())].concat())
        .collect()
}

impl Protobuf {
    pub fn parse(text: &str, sources: &[Source]) -> Result<(Self, Texts), String> {
        let descriptor = BASE64_STANDARD.decode(text.trim());
        let was_serialized = descriptor.is_ok();
        let given = match descriptor {
            Ok(bytes) => descriptor_to_text(bytes, sources)?,
            Err(_) => text.into(),
        };
        require_size(&given)?;
        Ok((
            Self {
                file: compile_text(&given, sources)?,
                with_opaque_any: OnceLock::new(),
            },
            Texts {
                normalized: given.clone(),
                given,
                was_serialized,
            },
        ))
    }

    /// `None` if only its own text stands for it.
    pub fn normalized(&self, sources: &[Source]) -> Option<String> {
        printed(&self.file, true, sources).or_else(|| printed(&self.file, false, sources))
    }

    /// For the files that are built in, and for names written in full, which are in no source's size.
    pub fn imported_bytes(&self) -> usize {
        let bytes = |it: FileDescriptor| {
            if it.name() == "google/protobuf/descriptor.proto" {
                256 << 10
            } else {
                (8 << 10) + 3 * names::total_bytes(it.file_descriptor_proto())
            }
        };
        self.file.parent_pool().files().map(bytes).sum()
    }

    pub fn serialized(&self) -> String {
        use prost_reflect::ReflectMessage;
        let descriptor = FileDescriptorProto::default().descriptor();
        // As a dynamic message it keeps its custom options.
        let mut file = DynamicMessage::decode(descriptor, &self.file.encode_to_vec()[..])
            .expect("it has just been encoded");
        file.clear_field_by_name("source_code_info");
        BASE64_STANDARD.encode(file.encode_to_vec())
    }

    pub fn message_names(&self) -> Vec<String> {
        with_nested(self.file.messages())
            .iter()
            .map(|it| it.full_name().into())
            .collect()
    }

    /// Reads the indexes that lead to a message. No index at all stands for the first message.
    fn read_message(&self, indexes: &mut &[u8]) -> Option<MessageDescriptor> {
        let count = read_long(indexes).filter(|it| *it >= 0)?;
        let mut index = || usize::try_from(read_long(indexes)?).ok();
        let first = self
            .file
            .messages()
            .nth(if count == 0 { 0 } else { index()? })?;
        (1..count).try_fold(first, |outer, _| outer.child_messages().nth(index()?))
    }

    /// Takes the indexes off the payload, unless they are in a header.
    pub fn message_of(
        &self,
        after_id: Option<&[u8]>,
        payload: &mut &[u8],
    ) -> Result<MessageDescriptor, String> {
        let message = match after_id {
            Some([]) => self.file.messages().next(),
            Some(mut indexes) => self.read_message(&mut indexes),
            None => self.read_message(payload),
        };
        message.ok_or_else(|| "its message indexes name no message of the schema".into())
    }

    pub fn check(&self, after_id: Option<&[u8]>, mut payload: &[u8]) -> Result<(), String> {
        walk::check(&self.message_of(after_id, &mut payload)?, payload).map(drop)
    }

    pub fn to_json(
        &self,
        after_id: Option<&[u8]>,
        mut payload: &[u8],
        memory_bytes: usize,
    ) -> Result<String, String> {
        let message = self.message_of(after_id, &mut payload)?;
        require_memory(walk::check(&message, payload)?, memory_bytes)?;
        let print = |of| {
            let message = DynamicMessage::decode(of, payload).map_err(|it| it.to_string())?;
            bounded_json::to_json(&message, payload.len())
        };
        match print(message.clone()) {
            Err(problem) if problem.ends_with("' not found") => {
                let pool = self
                    .with_opaque_any
                    .get_or_init(|| opaque_any::with_opaque_any(self.file.parent_pool()));
                print(
                    pool.as_ref()
                        .and_then(|it| it.get_message_by_name(message.full_name()))
                        .ok_or(problem)?,
                )
            }
            outcome => outcome,
        }
    }

    pub fn encode(&self, json: &str, name: Option<&str>, out: &mut Vec<u8>) -> Result<(), String> {
        let is_named = |it: &MessageDescriptor| {
            name.is_none_or(|name| {
                it.full_name()
                    .strip_suffix(name)
                    .is_some_and(|it| it.is_empty() || it.ends_with('.'))
            })
        };
        let descriptor = with_nested(self.file.messages()).into_iter().find(is_named);
        let descriptor = descriptor.ok_or_else(|| {
            format!(
                "the schema has no such message, but {:?}",
                self.message_names()
            )
        })?;
        // A path has a field's number before each index.
        match &Vec::from_iter(
            descriptor
                .path()
                .iter()
                .skip(1)
                .step_by(2)
                .map(|&it| i64::from(it)),
        )[..]
        {
            [0] => out.push(0),
            indexes => [indexes.len() as i64]
                .iter()
                .chain(indexes)
                .for_each(|&it| write_long(it, out)),
        }
        let input = &mut serde_json::Deserializer::from_str(json);
        let message = DynamicMessage::deserialize(descriptor.clone(), &mut *input)
            .and_then(|it| input.end().map(|()| it))
            .map_err(|it| it.to_string())?;
        let bytes = message.encode_to_vec();
        walk::check(&descriptor, &bytes).map(|_| out.extend(bytes))
    }
}
