//! A compiled file as `.proto` text. Messages keep their order, since records name them by their indexes.

use std::fmt::Write;

use prost_reflect::prost_types::FieldDescriptorProto;
use prost_reflect::prost_types::field_descriptor_proto::{Label, Type};
use prost_reflect::{
    DynamicMessage, EnumDescriptor, ExtensionDescriptor, FieldDescriptor, FileDescriptor, Kind,
    MessageDescriptor, ServiceDescriptor, Syntax, Value,
};

struct Printer {
    text: String,
    depth: usize,
    is_proto3: bool,
    is_normalizing: bool,
}

/// To normalize is to sort imports by name, and fields by number.
pub(super) fn print(file: &FileDescriptor, is_normalizing: bool) -> String {
    let mut printer = Printer {
        text: String::new(),
        depth: 0,
        is_proto3: file.syntax() == Syntax::Proto3,
        is_normalizing,
    };
    printer.file(file);
    printer.text
}

fn quoted(text: &str) -> String {
    Value::String(text.into()).to_string()
}

fn type_name(kind: &Kind) -> String {
    match kind {
        Kind::Message(it) => format!(".{}", it.full_name()),
        Kind::Enum(it) => format!(".{}", it.full_name()),
        scalar => format!("{scalar:?}"),
    }
}

/// Each field that is set, once for each of its values. `brackets` go around an extension's name.
fn entries(message: &DynamicMessage, [open, close]: [&str; 2]) -> Vec<(String, String)> {
    let own = message
        .fields()
        .map(|(it, value)| (it.name().to_owned(), it.kind(), value));
    let extensions = message
        .extensions()
        .map(|(it, value)| (format!("{open}{}{close}", it.full_name()), it.kind(), value));
    let mut entries = Vec::new();
    for (name, kind, value) in own.chain(extensions) {
        let values = match (value, kind.as_message()) {
            (Value::List(all), _) => all.iter().map(|it| constant(it, &kind)).collect(),
            (Value::Map(all), Some(entry)) => {
                let kind = entry.map_entry_value_field().kind();
                let mut all = Vec::from_iter(all.iter().map(|(key, it)| {
                    format!(
                        "{{ key: {} value: {} }}",
                        Value::from(key.clone()),
                        constant(it, &kind)
                    )
                }));
                all.sort();
                all
            }
            _ => vec![constant(value, &kind)],
        };
        entries.extend(values.into_iter().map(|it| (name.clone(), it)));
    }
    entries
}

fn constant(value: &Value, kind: &Kind) -> String {
    match value {
        Value::EnumNumber(number)
            if let Some(it) = kind.as_enum().and_then(|it| it.get_value(*number)) =>
        {
            it.name().into()
        }
        Value::Message(it) => format!(
            "{{ {}}}",
            String::from_iter(
                entries(it, ["[", "]"])
                    .iter()
                    .map(|(name, it)| format!("{name}: {it} "))
            )
        ),
        Value::F32(it) if it.is_nan() => "nan".into(),
        Value::F64(it) if it.is_nan() => "nan".into(),
        other => other.to_string(),
    }
}

fn options(all: &DynamicMessage) -> Vec<String> {
    // Without the dot, a name is looked for in the file's own package first.
    entries(all, ["(.", ")"])
        .iter()
        .map(|(name, value)| format!("{name} = {value}"))
        .collect()
}

fn bracketed(options: Vec<String>) -> String {
    if options.is_empty() {
        String::new()
    } else {
        format!(" [{}]", options.join(", "))
    }
}

fn usual_json_name(name: &str) -> String {
    let capitalized = |(place, word): (usize, &str)| match word.split_at_checked(1) {
        Some((first, rest)) if place > 0 => first.to_ascii_uppercase() + rest,
        _ => word.into(),
    };
    name.split('_').enumerate().map(capitalized).collect()
}

/// The nested message that the field's own declaration defines.
fn own_message(field: &FieldDescriptor) -> Option<MessageDescriptor> {
    field
        .kind()
        .as_message()
        .filter(|it| {
            (field.is_map() || field.is_group())
                && it.parent_message().as_ref() == Some(field.parent_message())
        })
        .cloned()
}

impl Printer {
    fn line(&mut self, line: impl AsRef<str>) {
        let _ = writeln!(
            self.text,
            "{:indent$}{}",
            "",
            line.as_ref(),
            indent = 2 * self.depth
        );
    }

    fn block(&mut self, head: String, body: impl FnOnce(&mut Self)) {
        if self.depth == 0 {
            self.text.push('\n');
        }
        self.line(head + " {");
        self.depth += 1;
        body(self);
        self.depth -= 1;
        self.line("}");
    }

    fn options(&mut self, all: DynamicMessage) {
        options(&all)
            .iter()
            .for_each(|it| self.line(format!("option {it};")));
    }

    fn ranges(&mut self, word: &str, ranges: impl Iterator<Item = (i64, i64)>) {
        ranges.for_each(|(first, last)| {
            self.line(if first == last {
                format!("{word} {first};")
            } else {
                format!("{word} {first} to {last};")
            })
        });
    }

    fn file(&mut self, file: &FileDescriptor) {
        self.line(format!(
            "syntax = \"proto{}\";",
            if self.is_proto3 { 3 } else { 2 }
        ));
        if !file.package_name().is_empty() {
            self.line(format!("package {};", file.package_name()));
        }
        let mut imports = Vec::from_iter(file.dependencies().map(|it| {
            (
                quoted(it.name()),
                file.public_dependencies().any(|other| other == it),
            )
        }));
        if self.is_normalizing {
            imports.sort();
        }
        imports.iter().for_each(|(name, is_public)| {
            self.line(format!(
                "import {}{name};",
                if *is_public { "public " } else { "" }
            ))
        });
        self.options(file.options());
        file.messages().for_each(|it| self.message(&it));
        file.enums().for_each(|it| self.enumeration(&it));
        file.extensions().for_each(|it| self.extension(&it));
        file.services().for_each(|it| self.service(&it));
    }

    fn message(&mut self, message: &MessageDescriptor) {
        self.block(format!("message {}", message.name()), |this| {
            this.message_body(message)
        });
    }

    fn message_body(&mut self, message: &MessageDescriptor) {
        self.options(message.options());
        let mut fields = Vec::from_iter(message.fields());
        let implied = std::collections::HashSet::<_>::from_iter(
            fields
                .iter()
                .filter_map(own_message)
                .map(|it| it.path().to_vec()),
        );
        // A map's entry is a nested message too, so moving its field would change the indexes of others.
        let may_sort = self.is_normalizing
            && (implied.is_empty() || implied.len() == message.child_messages().len());
        fields.sort_by_key(|it| {
            if may_sort {
                it.number() as i32
            } else {
                it.path().last().copied().unwrap_or_default()
            }
        });
        let mut nested = message
            .child_messages()
            .filter(|it| !implied.contains(it.path()))
            .peekable();
        let mut printed_oneofs = std::collections::HashSet::new();
        for field in &fields {
            let own = own_message(field);
            while let Some(earlier) =
                nested.next_if(|it| own.as_ref().is_some_and(|own| it.path() < own.path()))
            {
                self.message(&earlier);
            }
            match field.containing_oneof().filter(|it| !it.is_synthetic()) {
                None => self.field(field, true),
                Some(oneof) if printed_oneofs.insert(oneof.path().to_vec()) => {
                    self.block(format!("oneof {}", oneof.name()), |this| {
                        let mut members = Vec::from_iter(oneof.fields());
                        members.sort_by_key(|it| it.number() * u32::from(may_sort));
                        this.options(oneof.options());
                        members.iter().for_each(|it| this.field(it, false));
                    })
                }
                Some(_) => {}
            }
        }
        nested.for_each(|it| self.message(&it));
        message.child_enums().for_each(|it| self.enumeration(&it));
        message
            .child_extensions()
            .for_each(|it| self.extension(&it));
        let inclusive = |it: std::ops::Range<u32>| (i64::from(it.start), i64::from(it.end) - 1);
        self.ranges("reserved", message.reserved_ranges().map(inclusive));
        message
            .reserved_names()
            .for_each(|it| self.line(format!("reserved {};", quoted(it))));
        self.ranges("extensions", message.extension_ranges().map(inclusive));
    }

    fn label(&self, field: &FieldDescriptorProto) -> &'static str {
        match field.label() {
            Label::Repeated => "repeated ",
            Label::Required => "required ",
            Label::Optional if self.is_proto3 && !field.proto3_optional() => "",
            Label::Optional => "optional ",
        }
    }

    fn field(&mut self, field: &FieldDescriptor, has_label: bool) {
        let (proto, kind, mut all) = (
            field.field_descriptor_proto(),
            field.kind(),
            options(&field.options()),
        );
        if proto.default_value.is_some() {
            all.push(format!(
                "default = {}",
                constant(&field.default_value(), &kind)
            ));
        }
        if field.json_name() != usual_json_name(field.name()) {
            all.push(format!("json_name = {}", quoted(field.json_name())));
        }
        let (label, rest) = (
            if has_label { self.label(proto) } else { "" },
            format!("= {}{}", field.number(), bracketed(all)),
        );
        match own_message(field) {
            Some(group) if proto.r#type() == Type::Group => self
                .block(format!("{label}group {} {rest}", group.name()), |this| {
                    this.message_body(&group)
                }),
            Some(entry) => {
                let types =
                    Vec::from_iter(entry.fields().map(|it| type_name(&it.kind()))).join(", ");
                self.line(format!("map<{types}> {} {rest};", field.name()));
            }
            None => self.line(format!(
                "{label}{} {} {rest};",
                type_name(&kind),
                field.name()
            )),
        }
    }

    fn extension(&mut self, field: &ExtensionDescriptor) {
        let (proto, mut all) = (field.field_descriptor_proto(), options(&field.options()));
        if proto.default_value.is_some() {
            all.push(format!(
                "default = {}",
                constant(&field.default_value(), &field.kind())
            ));
        }
        let (label, all) = (self.label(proto), bracketed(all));
        let line = format!(
            "{label}{} {} = {}{all};",
            type_name(&field.kind()),
            field.name(),
            field.number()
        );
        self.block(
            format!("extend .{}", field.containing_message().full_name()),
            |this| this.line(line),
        );
    }

    fn enumeration(&mut self, of: &EnumDescriptor) {
        self.block(format!("enum {}", of.name()), |this| {
            this.options(of.options());
            // The first value is the default.
            let mut values = Vec::from_iter(of.values());
            values.sort_by(|one, other| one.path().cmp(other.path()));
            values.iter().for_each(|it| {
                this.line(format!(
                    "{} = {}{};",
                    it.name(),
                    it.number(),
                    bracketed(options(&it.options()))
                ))
            });
            this.ranges(
                "reserved",
                of.reserved_ranges()
                    .map(|it| (i64::from(*it.start()), i64::from(*it.end()))),
            );
            of.reserved_names()
                .for_each(|it| this.line(format!("reserved {};", quoted(it))));
        });
    }

    fn service(&mut self, service: &ServiceDescriptor) {
        let end = |is_stream, it: MessageDescriptor| {
            format!(
                "({}.{})",
                if is_stream { "stream " } else { "" },
                it.full_name()
            )
        };
        self.block(format!("service {}", service.name()), |this| {
            this.options(service.options());
            for it in service.methods() {
                let head = format!(
                    "rpc {}{} returns {}",
                    it.name(),
                    end(it.is_client_streaming(), it.input()),
                    end(it.is_server_streaming(), it.output())
                );
                this.block(head, |this| this.options(it.options()));
            }
        });
    }
}
