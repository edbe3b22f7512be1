//! Shows an `Any` whose content is of a type that the schema does not import, which is the usual use of one.

use prost_reflect::DescriptorPool;
use prost_reflect::prost_types::DescriptorProto;

/// The printer knows an `Any` by its name. Under this one it is a message with a `type_url` and a `value`.
const NAME: &str = "OpaqueAny";

fn rename_within(message: &mut DescriptorProto) {
    for field in &mut message.field {
        if field.type_name() == ".google.protobuf.Any" {
            field.type_name = Some(format!(".google.protobuf.{NAME}"));
        }
    }
    message.nested_type.iter_mut().for_each(rename_within);
}

pub(super) fn with_opaque_any(original: &DescriptorPool) -> Option<DescriptorPool> {
    let mut files = Vec::from_iter(original.file_descriptor_protos().cloned());
    for file in &mut files {
        let any = file
            .message_type
            .iter()
            .find(|it| file.package() == "google.protobuf" && it.name() == "Any");
        let opaque = any.map(|it| DescriptorProto {
            name: Some(NAME.into()),
            ..it.clone()
        });
        file.message_type.extend(opaque);
        file.message_type.iter_mut().for_each(rename_within);
    }
    let mut pool = DescriptorPool::new();
    pool.add_file_descriptor_protos(files).ok().map(|()| pool)
}
