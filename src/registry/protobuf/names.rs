//! Bounds a file's names as they are once it is compiled. Each then repeats those of its package and its messages.

use prost_reflect::prost_types::{DescriptorProto, EnumDescriptorProto, FileDescriptorProto};

const MAX_NAME_BYTES: usize = 1024;
const MAX_TOTAL_BYTES: usize = 4 << 20;

#[derive(Default)]
struct Lengths {
    longest: usize,
    total: usize,
}

impl Lengths {
    /// Returns the length of its full name.
    fn add(&mut self, scope: usize, name: &str) -> usize {
        let length = scope + 1 + name.len();
        (self.longest, self.total) = (self.longest.max(length), self.total + length);
        length
    }

    fn add_all<'a>(&mut self, scope: usize, names: impl Iterator<Item = &'a str>) {
        names.for_each(|it| _ = self.add(scope, it));
    }

    fn add_types(
        &mut self,
        scope: usize,
        messages: &[DescriptorProto],
        enums: &[EnumDescriptorProto],
    ) {
        for it in enums {
            let own = self.add(scope, it.name());
            self.add_all(own, it.value.iter().map(|it| it.name()));
        }
        for it in messages {
            let own = self.add(scope, it.name());
            self.add_all(
                own,
                it.field.iter().chain(&it.extension).map(|it| it.name()),
            );
            self.add_all(own, it.oneof_decl.iter().map(|it| it.name()));
            self.add_types(own, &it.nested_type, &it.enum_type);
        }
    }

    fn of(file: &FileDescriptorProto) -> Self {
        let mut lengths = Self::default();
        let package = lengths.add(0, file.package());
        lengths.add_types(package, &file.message_type, &file.enum_type);
        lengths.add_all(package, file.extension.iter().map(|it| it.name()));
        for it in &file.service {
            let own = lengths.add(package, it.name());
            lengths.add_all(own, it.method.iter().map(|it| it.name()));
        }
        lengths
    }
}

pub(super) fn total_bytes(file: &FileDescriptorProto) -> usize {
    Lengths::of(file).total
}

pub(super) fn check(file: &FileDescriptorProto) -> Result<(), String> {
    match Lengths::of(file) {
        Lengths {
            longest: ..=MAX_NAME_BYTES,
            total: ..=MAX_TOTAL_BYTES,
        } => Ok(()),
        _ => Err(format!(
            "written in full, a name may have {MAX_NAME_BYTES} bytes, and all together {MAX_TOTAL_BYTES}"
        )),
    }
}
