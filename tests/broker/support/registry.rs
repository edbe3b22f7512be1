//! The schema registry's REST API.

use base64::prelude::*;
use serde_json::{Value, json};

use super::http::exchange;
use super::{Broker, Port, password_of};

pub struct Registry {
    pub port: Port,
}

/// An Avro record with fields of the type `long`. All but the first have a default.
pub fn avro_with(fields: &[&str]) -> Value {
    let field = |(place, name)| match place {
        0 => json!({"name": name, "type": "long"}),
        _ => json!({"name": name, "type": "long", "default": 0}),
    };
    let fields = Vec::from_iter(fields.iter().enumerate().map(field));
    json!({"schema": json!({"type": "record", "name": "Order", "fields": fields}).to_string()})
}

/// `payload`, after the prefix that names a schema.
pub fn framed(id: i64, payload: &[u8]) -> Vec<u8> {
    [&[0][..], &(id as i32).to_be_bytes(), payload].concat()
}

impl Broker {
    /// For the next start.
    pub fn serve_registry(&mut self) -> Registry {
        let port = Port::reserve();
        self.set_flag("--registry-listen", &port);
        Registry { port }
    }
}

impl Registry {
    /// `line` is a method and a target. `headers` each end in CRLF.
    pub fn send(&self, line: &str, headers: &str, body: &Value) -> (u16, Value) {
        let body = if body.is_null() {
            String::new()
        } else {
            body.to_string()
        };
        let request = format!(
            "{line} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n{headers}Content-Length: {}\r\n\r\n{body}",
            body.len()
        );
        let page = exchange(self.port.address, request.as_bytes()).unwrap();
        (
            page.status,
            serde_json::from_str(&page.body).expect(&page.body),
        )
    }

    pub fn call(&self, line: &str, body: &Value) -> (u16, Value) {
        self.send(line, "", body)
    }

    pub fn call_as(&self, user: &str, line: &str, body: &Value) -> (u16, Value) {
        let login = BASE64_STANDARD.encode(format!("{user}:{}", password_of(user)));
        self.send(line, &format!("Authorization: Basic {login}\r\n"), body)
    }

    /// For a request with no body, which must succeed.
    #[track_caller]
    pub fn ask(&self, line: &str) -> Value {
        let (status, answer) = self.call(line, &Value::Null);
        assert_eq!(status, 200, "{line}: {answer}");
        answer
    }

    #[track_caller]
    pub fn register(&self, subject: &str, schema: &Value) -> i64 {
        let (status, answer) = self.call(&format!("POST /subjects/{subject}/versions"), schema);
        assert_eq!(status, 200, "{answer}");
        answer["id"].as_i64().unwrap()
    }
}
