//! Our declarations beside the JSON specifications in Kafka's own jar: version ranges, and each
//! field's name, place, nullability, tag and default.

use std::fmt::Debug;
use std::ops::RangeInclusive;
use std::process::Command;

use bytes::{BufMut, Bytes};
use ringlane_protocol::{Request, messages};
use serde_json::Value;
use uuid::Uuid;

use crate::leaves::{Leaves, leaves, plain_name};
use crate::samples::{Sample, Source};
use crate::{read_request, read_response, request_body, response_body};

fn output(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

fn load(jars: &str, message: &str) -> Value {
    let jar = format!("{jars}/kafka-clients-*.jar");
    let text =
        output(Command::new("unzip").args(["-p", &jar, &format!("common/message/{message}.json")]));
    let json: String = text
        .lines()
        .filter(|line| !line.trim().starts_with("//"))
        .collect();
    serde_json::from_str(&json).expect(message)
}

fn range(text: &Value) -> Option<RangeInclusive<i16>> {
    let text = text.as_str().filter(|text| *text != "none")?;
    let (first, last) = match text.strip_suffix('+') {
        Some(first) => (first, "32767"),
        None => text.split_once('-').unwrap_or((text, text)),
    };
    Some(first.parse().unwrap()..=last.parse().unwrap())
}

/// Writes a message as its specification says, and notes what a reader must find in it.
struct SpecWriter<'a> {
    spec: &'a Value,
    version: i16,
    source: Source,
    written: Leaves,
    defaults: Leaves,
}

impl<'a> SpecWriter<'a> {
    fn within(&self, versions: &Value) -> bool {
        range(versions).is_some_and(|range| range.contains(&self.version))
    }

    fn flexible(&self) -> bool {
        self.within(&self.spec["flexibleVersions"])
    }

    fn length(&self, out: &mut Vec<u8>, kind: &str, length: i32) {
        match kind {
            _ if self.flexible() => varint(out, (length + 1) as usize),
            "string" => out.put_i16(length as i16),
            _ => out.put_i32(length),
        }
    }

    fn structure(&mut self, out: &mut Vec<u8>, fields: &'a Value, prefix: &str) {
        let mut tagged = Vec::new();
        for field in fields.as_array().unwrap() {
            let path = prefix.to_owned() + &plain_name(field["name"].as_str().unwrap());
            if !self.within(&field["versions"]) {
                self.defaults.insert(path, vec![default(field)]);
            } else if self.within(&field["taggedVersions"]) {
                // A tagged field with its default value would rightly not be written back.
                let source = std::mem::replace(&mut self.source, Source::new(0));
                let mut value = Vec::new();
                self.field(&mut value, field, &path);
                tagged.push((field["tag"].as_u64().unwrap(), value));
                self.source = source;
            } else {
                self.field(out, field, &path);
            }
        }
        if self.flexible() {
            tagged.sort();
            varint(out, tagged.len());
            for (tag, value) in tagged {
                varint(out, tag as usize);
                varint(out, value.len());
                out.extend(value);
            }
        }
    }

    fn field(&mut self, out: &mut Vec<u8>, field: &'a Value, path: &str) {
        let kind = field["type"].as_str().unwrap();
        let nullable = self.within(&field["nullableVersions"]) && kind != "records";
        let is_struct = kind.starts_with(char::is_uppercase);
        if nullable && self.source.gap() {
            self.written
                .entry(path.into())
                .or_default()
                .push("None".into());
            if is_struct {
                out.put_i8(-1)
            } else {
                self.length(out, kind, -1)
            }
        } else if let Some(element) = kind.strip_prefix("[]") {
            self.length(out, kind, 2);
            self.value(out, field, element, path);
            self.value(out, field, element, path);
        } else {
            if nullable && is_struct {
                out.put_i8(1);
            }
            self.value(out, field, kind, path);
        }
    }

    fn value(&mut self, out: &mut Vec<u8>, field: &'a Value, kind: &str, path: &str) {
        macro_rules! sample {
            ($type:ty, $value:ident => $bytes:expr) => {{
                let $value = <$type>::sample(&mut self.source);
                (format!("{:?}", $value), $bytes.to_vec())
            }};
        }
        let (text, bytes) = match kind {
            "bool" => sample!(bool, value => [u8::from(value)]),
            "int8" => sample!(i8, value => value.to_be_bytes()),
            "int16" => sample!(i16, value => value.to_be_bytes()),
            "uint16" => sample!(u16, value => value.to_be_bytes()),
            "int32" => sample!(i32, value => value.to_be_bytes()),
            "int64" => sample!(i64, value => value.to_be_bytes()),
            "float64" => sample!(f64, value => value.to_be_bytes()),
            "uuid" => sample!(Uuid, value => value.as_bytes()),
            "string" => sample!(String, value => value.as_bytes()),
            "bytes" | "records" => sample!(Bytes, value => value),
            _ => {
                let mut common = self.spec["commonStructs"].as_array().into_iter().flatten();
                let definition = common
                    .find(|common| common["name"] == kind)
                    .unwrap_or(field);
                return self.structure(out, &definition["fields"], &format!("{path}."));
            }
        };
        if matches!(kind, "string" | "bytes" | "records") {
            self.length(out, kind, bytes.len() as i32);
        }
        out.extend(bytes);
        self.written.entry(path.into()).or_default().push(text);
    }
}

fn varint(out: &mut Vec<u8>, mut value: usize) {
    while value >= 128 {
        out.push(value as u8 | 128);
        value >>= 7;
    }
    out.push(value as u8);
}

fn default(field: &Value) -> String {
    let stated = match &field["default"] {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        other => other.to_string(),
    };
    match (field["type"].as_str().unwrap(), stated.as_str()) {
        (_, "null") => "None".into(),
        ("string", text) => format!("{text:?}"),
        ("bool", "") => "false".into(),
        ("uuid", "") => Uuid::nil().to_string(),
        (_, "") => "0".into(),
        (_, text) => match text.strip_prefix("0x") {
            Some(hex) => i64::from_str_radix(hex, 16).unwrap().to_string(),
            None => stated,
        },
    }
}

fn compare<M: Debug>(
    spec: &Value,
    version: i16,
    write: impl Fn(&M) -> Bytes,
    read: impl Fn(&Bytes) -> M,
) {
    let context = format!("{} v{version}", spec["name"]);
    for seed in 0..20 {
        let mut writer = SpecWriter {
            spec,
            version,
            source: Source::new(seed),
            written: Leaves::new(),
            defaults: Leaves::new(),
        };
        let mut bytes = Vec::new();
        writer.structure(&mut bytes, &spec["fields"], "");
        let message = read(&bytes.clone().into());
        assert_eq!(write(&message), bytes, "{context}");
        let mut found = leaves(&message);
        for (path, values) in &writer.written {
            assert_eq!(
                found.remove(path).as_ref(),
                Some(values),
                "{context} {path}"
            );
        }
        for (path, mut values) in found {
            values.dedup();
            if let Some(default) = writer.defaults.get(&path) {
                assert_eq!(&values, default, "{context} {path}");
            }
        }
    }
}

fn check<R: Request + Debug>(jars: &str)
where
    R::Response: Debug,
{
    let request = load(jars, &format!("{}Request", R::KEY));
    let response = load(jars, &format!("{}Response", R::KEY));
    let (first, last) = range(&request["validVersions"]).unwrap().into_inner();
    let last_stable = last - i16::from(request["latestVersionUnstable"] == true);
    assert_eq!(request["apiKey"], R::KEY.code());
    assert_eq!(R::VERSIONS, first..=last_stable, "{}", R::KEY);
    for version in R::VERSIONS {
        compare::<R>(
            &request,
            version,
            |request| request_body(version, request),
            |body| read_request(body, version).unwrap(),
        );
        compare(
            &response,
            version,
            |response| response_body::<R>(version, response),
            |body| read_response::<R>(body, version).unwrap(),
        );
    }
}

#[test]
#[ignore = "fetches Kafka's jars with Maven"]
fn every_message_follows_kafkas_specification() {
    let jars = output(&mut Command::new(concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/tests/kafka/fetch"
    )));
    macro_rules! check_all {
        ($($code:literal $name:ident, $versions:expr, $flexible:expr, $request:ident => $response:ident;)*) => {
            $(check::<messages::$request>(jars.trim());)*
        };
    }
    ringlane_protocol::with_apis!(check_all);
}
