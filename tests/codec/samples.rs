//! A message of any type with a recognisable value in every field.

use bytes::Bytes;
use ringlane_protocol::batch::Serial;
use ringlane_protocol::{ErrorCode, Records};
use uuid::Uuid;

pub struct Source {
    random: fastrand::Rng,
    /// Whether some fields are left null, empty or false.
    gaps: bool,
}

impl Source {
    /// Seed 0 fills every field.
    pub fn new(seed: u64) -> Self {
        Self {
            random: fastrand::Rng::with_seed(seed),
            gaps: seed != 0,
        }
    }

    pub fn gap(&mut self) -> bool {
        self.gaps && self.random.u8(..4) == 0
    }
}

pub trait Sample {
    fn sample(source: &mut Source) -> Self;
}

macro_rules! samples {
    ($source:ident; $($type:ty => $value:expr,)*) => {$(
        impl Sample for $type {
            #[allow(unused_variables, reason = "one type has a fixed value")]
            fn sample($source: &mut Source) -> Self {
                $value
            }
        }
    )*};
}

samples! { source;
    bool => !source.gap(),
    i8 => source.random.i8(20..),
    i16 => source.random.i16(1000..),
    u16 => source.random.u16(1000..),
    i32 => source.random.i32(1000..),
    i64 => source.random.i64(1000..),
    f64 => f64::from(i32::sample(source)) + 0.5,
    Uuid => Uuid::from_u128(source.random.u128(1..)),
    String => format!("é{}", i32::sample(source)),
    Bytes => format!("bytes{}", i32::sample(source)).into(),
    ErrorCode => ErrorCode(i16::sample(source)),
    // Kafka has no such field, so it must stay off the wire.
    Serial => Serial::NONE,
    Records => Records(Vec::from_iter(Option::<Bytes>::sample(source))),
}

impl<T: Sample> Sample for Option<T> {
    fn sample(source: &mut Source) -> Self {
        (!source.gap()).then(|| T::sample(source))
    }
}

impl<T: Sample> Sample for Vec<T> {
    fn sample(source: &mut Source) -> Self {
        let count = if source.gap() { 0 } else { 2 };
        (0..count).map(|_| T::sample(source)).collect()
    }
}

/// The product's declarations are read a second time, by a macro that implements [`Sample`].
#[allow(unused_imports, dead_code)]
#[path = "../../src/protocol/messages/mod.rs"]
mod messages;

mod declare {
    macro_rules! structs {
        ($(
            $(#[$doc:meta])*
            $name:ident {$(
                $(#[$field_doc:meta])*
                $field:ident: $type:ty $([$($versions:tt)*])? $(= $default:expr)?,
            )*}
        )*) => {$(
            impl $crate::samples::Sample for ringlane_protocol::messages::$name {
                #[allow(unused_variables, reason = "a message may have no fields")]
                fn sample(source: &mut $crate::samples::Source) -> Self {
                    Self { $($field: $crate::samples::Sample::sample(source),)* }
                }
            }
        )*};
    }
    pub(super) use structs;
    pub(super) use structs as empty;
}
