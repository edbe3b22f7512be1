//! `ringlane` commands that share their options.

use std::io::{Seek, Write};

use super::{BINARY, Broker, Port, clean_command, password_of};

#[derive(Clone)]
pub struct Session {
    pub flags: Vec<String>,
    pub password: String,
}

impl Session {
    pub fn at(bootstrap: impl std::fmt::Display) -> Self {
        Self {
            flags: vec![format!("--bootstrap={bootstrap}")],
            password: String::new(),
        }
    }

    pub fn with(&self, flags: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let mut session = self.clone();
        session.flags.extend(flags.into_iter().map(Into::into));
        session
    }

    pub fn as_user(&self, user: &str) -> Self {
        Self {
            password: password_of(user),
            ..self.with([format!("--user={user}")])
        }
    }

    /// `words` are separated by spaces. Gives standard output, or else standard error.
    pub fn pipe(&self, words: &str, input: &str) -> Result<String, String> {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(input.as_bytes()).unwrap();
        file.rewind().unwrap();
        let mut command = clean_command(BINARY);
        command
            .args(words.split(' '))
            .args(&self.flags)
            .env("RINGLANE_PASSWORD", &self.password);
        let output = command.stdin(file).output().unwrap();
        match output.status.success() {
            true => Ok(String::from_utf8(output.stdout).unwrap()),
            false => Err(String::from_utf8(output.stderr).unwrap()),
        }
    }

    #[track_caller]
    pub fn run(&self, words: &str) -> String {
        self.pipe(words, "").unwrap()
    }

    #[track_caller]
    pub fn assert_fails(&self, words: &str, cause: &str) {
        let error = self.pipe(words, "x\n").expect_err(words);
        assert!(error.contains(cause), "{words}: {error}");
    }
}

impl Broker {
    /// Adds a listener, for the next start.
    pub fn listen(&mut self, scheme: &str) -> Port {
        let port = Port::reserve();
        self.flags.push(format!("--listen={scheme}://{port}"));
        port
    }

    /// Makes `admin` the first user, at the next start.
    pub fn bootstrap_admin(&mut self) {
        let user = format!("admin:{}", password_of("admin"));
        self.variables
            .push(("RINGLANE_BOOTSTRAP_USER".into(), user));
    }
}

/// The keys of a JSON object, in order, for tests that pin them.
pub fn keys_of(object: &serde_json::Value) -> String {
    let mut keys: Vec<_> = object.as_object().unwrap().keys().cloned().collect();
    keys.sort();
    keys.join(" ")
}
