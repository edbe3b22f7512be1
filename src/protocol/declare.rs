//! The macro that turns a message's one declaration into its struct, defaults and codec.

/// Declares structs, with their fields in wire order:
///
/// ```text
/// Example {
///     always: i32,
///     added_in_v3: i64 [3..] = -1,
///     dropped_after_v4: String [..=4],
///     nullable_from_v2: Option<String> [.., null 2..] = empty(),
///     tagged: Uuid [5.., tag 0],
/// }
/// ```
///
/// A field outside its versions is not written, and reads as its default. Tagged fields are
/// declared in the order of their tags, and written only when they differ from their default.
macro_rules! structs {
    ($(
        $(#[$doc:meta])*
        $name:ident {$(
            $(#[$field_doc:meta])*
            $field:ident: $type:ty
            $([$versions:expr $(, null $nullable:expr)? $(, tag $tag:literal)?])?
            $(= $default:expr)?,
        )*}
    )*) => {$(
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq)]
        pub struct $name {
            $($(#[$field_doc])* pub $field: $type,)*
        }

        const _: () = {
            #[allow(unused_imports, reason = "a struct may have no field")]
            use $crate::declare::field;
            use $crate::wire::{DecodeError, Reader, Struct, Wire, Writer};

            impl Default for $name {
                fn default() -> Self {
                    Self { $($field: field!(default $type $(, $default)?),)* }
                }
            }

            impl Struct for $name {}

            impl Wire for $name {
                $(field!(accessor $field);)*

                fn encode(&self, writer: &mut Writer) {
                    $(field!(
                        encode writer, self.$field
                        $(, $versions $(, null $nullable)? $(, tag $tag)?)?
                    );)*
                    let count = 0 $(+ usize::from(field!(
                        sends_tag writer, self.$field, field!(default $type $(, $default)?)
                        $(, $versions $(, tag $tag)?)?
                    )))*;
                    writer.tagged_field_count(count);
                    $(field!(
                        encode_tag writer, self.$field, field!(default $type $(, $default)?)
                        $(, $versions $(, tag $tag)?)?
                    );)*
                }

                #[allow(unused_mut, unused_variables, reason = "most structs have no tagged field")]
                fn decode(reader: &mut Reader) -> Result<Self, DecodeError> {
                    let mut value = Self {$(
                        $field: {
                            reader.field = concat!(stringify!($name), ".", stringify!($field));
                            field!(
                                decode reader, field!(default $type $(, $default)?)
                                $(, $versions $(, null $nullable)? $(, tag $tag)?)?
                            )
                        },
                    )*};
                    reader.tagged_fields(&mut |tag, reader| {
                        $($($(if tag == $tag && field!(within reader, $versions) {
                            value.$field = Wire::decode(reader)?;
                        })?)?)*
                        Ok(())
                    })?;
                    Ok(value)
                }
            }
        };
    )*};
}

/// One field's share of each function that `structs!` writes.
macro_rules! field {
    (default $type:ty) => { <$type>::default() };
    (default $type:ty, $default:expr) => { $default };

    (accessor throttle_time_ms) => {
        fn throttle_time_ms(&mut self) -> Option<&mut i32> {
            Some(&mut self.throttle_time_ms)
        }
    };
    (accessor $other:ident) => {};

    (within $codec:ident, $versions:expr) => {
        std::ops::RangeBounds::<i16>::contains(&$versions, &$codec.version)
    };

    (encode $writer:ident, $value:expr) => { $value.encode($writer) };
    (encode $writer:ident, $value:expr, $versions:expr, tag $tag:literal) => {};
    (encode $writer:ident, $value:expr, $versions:expr) => {
        if field!(within $writer, $versions) {
            $value.encode($writer);
        }
    };
    (encode $writer:ident, $value:expr, $versions:expr, null $nullable:expr) => {
        if field!(within $writer, $nullable) {
            field!(encode $writer, $value, $versions);
        } else if field!(within $writer, $versions) {
            $crate::wire::encode_not_null(&$value, $writer);
        }
    };

    (sends_tag $writer:ident, $value:expr, $default:expr, $versions:expr, tag $tag:literal) => {
        field!(within $writer, $versions) && $value != $default
    };
    (sends_tag $($untagged:tt)*) => { false };

    (encode_tag $writer:ident, $value:expr, $default:expr, $versions:expr, tag $tag:literal) => {
        if field!(sends_tag $writer, $value, $default, $versions, tag $tag) {
            $writer.tagged_field($tag, &$value);
        }
    };
    (encode_tag $($untagged:tt)*) => {};

    (decode $reader:ident, $default:expr) => { Wire::decode($reader)? };
    (decode $reader:ident, $default:expr, $versions:expr, tag $tag:literal) => { $default };
    (decode $reader:ident, $default:expr, $versions:expr) => {
        if field!(within $reader, $versions) { Wire::decode($reader)? } else { $default }
    };
    (decode $reader:ident, $default:expr, $versions:expr, null $nullable:expr) => {
        if field!(within $reader, $versions) && !field!(within $reader, $nullable) {
            Some(Wire::decode($reader)?)
        } else {
            field!(decode $reader, $default, $versions)
        }
    };
}

pub(super) use field;
pub(super) use structs;

/// The default of a nullable field for which Kafka does not name null as the default.
pub(super) fn empty<T: Default>() -> Option<T> {
    Some(T::default())
}
