//! The types that a setting can have, and how each is read from text.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

/// A setting's type as Kafka knows it. `as i8` gives its code in DescribeConfigs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(i8)]
pub enum Kind {
    Boolean = 1,
    String = 2,
    Int = 3,
    Short = 4,
    Long = 5,
    Double = 6,
    List = 7,
}

pub(crate) trait Value: Sized {
    const KIND: Kind;

    /// Reads trimmed text.
    fn parse(text: &str) -> Option<Self>;

    /// What `parse` accepts, to follow "must be".
    fn expected() -> String;

    /// The value of a setting that has no default and is not set, if the type has one.
    fn unset() -> Option<Self> {
        None
    }
}

macro_rules! integers {
    ($($type:ty => $kind:ident),*) => {$(
        impl Value for $type {
            const KIND: Kind = Kind::$kind;

            fn parse(text: &str) -> Option<Self> {
                text.parse().ok()
            }

            fn expected() -> String {
                format!("a whole number of at most {} bits", Self::BITS)
            }
        }
    )*};
}

integers!(i16 => Short, i32 => Int, i64 => Long);

impl Value for f64 {
    const KIND: Kind = Kind::Double;

    fn parse(text: &str) -> Option<Self> {
        text.parse().ok().filter(|number: &f64| number.is_finite())
    }

    fn expected() -> String {
        "a number".into()
    }
}

impl Value for bool {
    const KIND: Kind = Kind::Boolean;

    fn parse(text: &str) -> Option<Self> {
        text.to_ascii_lowercase().parse().ok()
    }

    fn expected() -> String {
        "true or false".into()
    }
}

impl Value for String {
    const KIND: Kind = Kind::String;

    fn parse(text: &str) -> Option<Self> {
        Some(text.into())
    }

    fn expected() -> String {
        "text".into()
    }
}

impl<T: Value> Value for Option<T> {
    const KIND: Kind = T::KIND;

    fn parse(text: &str) -> Option<Self> {
        T::parse(text).map(Some)
    }

    fn expected() -> String {
        T::expected()
    }

    fn unset() -> Option<Self> {
        Some(None)
    }
}

/// The items of a list, which may be empty.
pub(super) fn items(list: &str) -> impl Iterator<Item = &str> {
    list.split(',')
        .map(str::trim)
        .filter(|item| !item.is_empty())
}

impl<T: Value> Value for Vec<T> {
    const KIND: Kind = Kind::List;

    fn parse(text: &str) -> Option<Self> {
        items(text).map(T::parse).collect()
    }

    fn expected() -> String {
        format!("a comma-separated list of {}", T::expected())
    }
}

macro_rules! choice {
    ($(#[$doc:meta])* $name:ident compared by $equal:path { $($variant:ident = $text:literal),* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub enum $name { $($variant),* }

        impl $name {
            pub fn from_name(text: &str) -> Option<Self> {
                [$(Self::$variant),*].into_iter().find(|choice| $equal(choice.name(), text))
            }

            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $text),* }
            }
        }

        impl Value for $name {
            const KIND: Kind = Kind::String;

            fn parse(text: &str) -> Option<Self> {
                Self::from_name(text)
            }

            fn expected() -> String {
                [$($text),*].join(" or ")
            }
        }
    };
}

pub(super) use choice;

choice!(TimestampType compared by str::eq { CreateTime = "CreateTime", LogAppendTime = "LogAppendTime" });
choice!(ValidationLevel compared by str::eq_ignore_ascii_case { Id = "id", Payload = "payload" });
choice!(SubjectStrategy compared by is_class {
    Topic = "io.confluent.kafka.serializers.subject.TopicNameStrategy",
    Record = "io.confluent.kafka.serializers.subject.RecordNameStrategy",
    TopicRecord = "io.confluent.kafka.serializers.subject.TopicRecordNameStrategy"
});

fn is_class(class: &str, text: &str) -> bool {
    class == text || class.rsplit('.').next() == Some(text)
}

choice!(AssignorKind compared by str::eq { Uniform = "uniform", Range = "range" });
choice!(
    /// In which directions a running group may change between the classic and consumer protocols.
    MigrationPolicy compared by str::eq_ignore_ascii_case {
        Bidirectional = "bidirectional", Upgrade = "upgrade", Downgrade = "downgrade", Disabled = "disabled"
    }
);
choice!(Compression compared by str::eq {
    Producer = "producer", Uncompressed = "uncompressed", Gzip = "gzip", Snappy = "snappy", Lz4 = "lz4", Zstd = "zstd"
});
choice!(Cleanup compared by str::eq { Delete = "delete", Compact = "compact" });

choice!(Mechanism compared by str::eq_ignore_ascii_case {
    ScramSha256 = "SCRAM-SHA-256", ScramSha512 = "SCRAM-SHA-512", Plain = "PLAIN", OAuthBearer = "OAUTHBEARER"
});
choice!(TlsVersion compared by str::eq_ignore_ascii_case { V1_2 = "TLSv1.2", V1_3 = "TLSv1.3" });
choice!(ClientAuth compared by str::eq_ignore_ascii_case { None = "none", Requested = "requested", Required = "required" });
choice!(Scheme compared by str::eq_ignore_ascii_case {
    Plaintext = "plaintext", Ssl = "ssl", SaslPlaintext = "sasl_plaintext", SaslSsl = "sasl_ssl"
});

impl Scheme {
    pub fn has_tls(self) -> bool {
        matches!(self, Self::Ssl | Self::SaslSsl)
    }

    pub fn has_sasl(self) -> bool {
        matches!(self, Self::SaslPlaintext | Self::SaslSsl)
    }
}

/// A set of principals. They are separated by semicolons, since a certificate's subject has commas.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Principals(pub BTreeSet<String>);

impl Value for Principals {
    const KIND: Kind = Kind::String;

    fn parse(text: &str) -> Option<Self> {
        let listed = text
            .split(';')
            .map(str::trim)
            .filter(|item| !item.is_empty());
        let is_one = |item: &str| {
            let kinds = ["User:", "Group:"];
            kinds.iter().any(|it| item.starts_with(it))
                && kinds.iter().flat_map(|it| item.matches(it)).count() == 1
        };
        listed
            .map(|item| is_one(item).then(|| item.into()))
            .collect::<Option<_>>()
            .map(Self)
    }

    fn expected() -> String {
        "a semicolon-separated list of User:NAME or Group:NAME".into()
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AddressLimits(pub BTreeMap<IpAddr, u32>);

impl Value for AddressLimits {
    const KIND: Kind = Kind::String;

    fn parse(text: &str) -> Option<Self> {
        let pair = |item: &str| {
            let (address, limit) = item.rsplit_once(':')?;
            let address: IpAddr = address.trim_matches(['[', ']']).parse().ok()?;
            Some((address.to_canonical(), limit.parse().ok()?))
        };
        items(text).map(pair).collect::<Option<_>>().map(Self)
    }

    fn expected() -> String {
        "a comma-separated list of IP:COUNT".into()
    }
}

/// With neither set, a topic keeps everything.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CleanupPolicy {
    pub delete: bool,
    pub compact: bool,
}

impl Value for CleanupPolicy {
    const KIND: Kind = Kind::List;

    fn parse(text: &str) -> Option<Self> {
        let listed = Vec::<Cleanup>::parse(text)?;
        Some(Self {
            delete: listed.contains(&Cleanup::Delete),
            compact: listed.contains(&Cleanup::Compact),
        })
    }

    fn expected() -> String {
        Vec::<Cleanup>::expected()
    }
}

/// Replicas of one topic, each as a partition and a node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ReplicaList {
    All,
    Only(BTreeSet<(i32, i32)>),
}

impl ReplicaList {
    pub fn has(&self, partition: i32, node: i32) -> bool {
        match self {
            Self::All => true,
            Self::Only(listed) => listed.contains(&(partition, node)),
        }
    }
}

impl Value for ReplicaList {
    const KIND: Kind = Kind::List;

    fn parse(text: &str) -> Option<Self> {
        let pair = |item: &str| {
            let (partition, node) = item.split_once(':')?;
            Some((partition.parse().ok()?, node.parse().ok()?))
        };
        match text {
            "*" => Some(Self::All),
            _ => items(text).map(pair).collect::<Option<_>>().map(Self::Only),
        }
    }

    fn expected() -> String {
        "* or a comma-separated list of PARTITION:BROKER".into()
    }
}
