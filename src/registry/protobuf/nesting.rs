//! Refuses options that nest too deeply. `protox` limits the nesting of messages, but not that of an option's value.

use prost_reflect::prost_types::FileDescriptorProto;
use prost_reflect::{DynamicMessage, ReflectMessage, Value};

const MAX_NESTING: usize = 64;

fn skip_past<'a>(mut rest: &'a [u8], end: &[u8], has_escapes: bool) -> &'a [u8] {
    while !rest.is_empty() && !rest.starts_with(end) {
        rest = rest
            .get(1 + usize::from(has_escapes && rest[0] == b'\\')..)
            .unwrap_or_default();
    }
    rest.get(end.len()..).unwrap_or_default()
}

/// Counts brackets, and the dots of a name, outside strings and comments.
pub(super) fn check_text(text: &str) -> Result<(), String> {
    let (mut rest, mut depth, mut dots) = (text.as_bytes(), 0usize, 0);
    while let Some(&byte) = rest.split_off_first() {
        match (byte, rest) {
            (b'"' | b'\'', _) => rest = skip_past(rest, &[byte], true),
            (b'#', _) | (b'/', [b'/', ..]) => rest = skip_past(rest, b"\n", false),
            (b'/', [b'*', comment @ ..]) => rest = skip_past(comment, b"*/", false),
            (b'{' | b'<', _) => (depth, dots) = (depth + 1, 0),
            (b'}' | b'>', _) => (depth, dots) = (depth.saturating_sub(1), 0),
            (b'.', _) => dots += 1,
            (b';' | b'=' | b',' | b':', _) => dots = 0,
            _ => {}
        }
        if depth + dots > MAX_NESTING {
            return Err(format!(
                "it nests brackets or names more than {MAX_NESTING} deep"
            ));
        }
    }
    Ok(())
}

/// A compiled descriptor has no option left as text, which the compiler would go on to parse.
pub(super) fn check_descriptor(bytes: &[u8]) -> Result<(), String> {
    fn has_text(value: &Value) -> bool {
        match value {
            Value::Message(it) => it
                .fields()
                .any(|(field, value)| field.name() == "uninterpreted_option" || has_text(value)),
            Value::List(all) => all.iter().any(has_text),
            _ => false,
        }
    }
    let file = DynamicMessage::decode(FileDescriptorProto::default().descriptor(), bytes);
    match has_text(&Value::Message(file.map_err(|it| {
        format!("it is neither a .proto file nor a descriptor in base64: {it}")
    })?)) {
        true => Err("its descriptor has uninterpreted options".into()),
        false => Ok(()),
    }
}
