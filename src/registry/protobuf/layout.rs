//! What a file's records depend on. A few files cannot be printed, such as one that extends with a group, and this
//! tells whether a printed text still means the same.

use prost_reflect::FileDescriptor;
use prost_reflect::prost_types::FieldDescriptorProto;

use super::with_nested;

/// Each message's name, indexes and fields, and then the extensions.
pub(super) fn layout(file: &FileDescriptor) -> Vec<String> {
    let described = |it: &FieldDescriptorProto| {
        format!(
            "{} {} {:?} {:?}",
            it.number(),
            it.name(),
            it.label(),
            it.r#type()
        )
    };
    let (mut lines, mut extensions) = (Vec::new(), Vec::from_iter(file.extensions()));
    for message in with_nested(file.messages()) {
        lines.push(format!("{} {:?}", message.full_name(), message.path()));
        lines.extend(
            message
                .fields()
                .map(|it| described(it.field_descriptor_proto())),
        );
        extensions.extend(message.child_extensions());
    }
    lines.extend(
        extensions
            .iter()
            .map(|it| described(it.field_descriptor_proto())),
    );
    lines
}
