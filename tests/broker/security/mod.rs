//! TLS, SASL, ACLs and quotas, on one broker.

mod admin_port;
mod audit;
mod commands;
mod console;
mod every_api;
mod limits;
mod logins;
mod monitoring;
mod moves;
mod oauth;
mod rights;
mod schemas;
mod tls;

use crate::support::*;

/// A broker with ACLs and the user `admin`. Its usual listener is plaintext, so anonymous.
struct Secured {
    broker: Broker,
    sasl: Port,
}

impl Secured {
    fn started(settings: &[&str]) -> Self {
        let mut broker = Broker::new(&[
            "--shards=2",
            "--set=authorizer.enable=true",
            "--set=offsets.topic.num.partitions=1",
        ]);
        broker
            .flags
            .extend(settings.iter().map(|setting| format!("--set={setting}")));
        let sasl = broker.listen("sasl_plaintext");
        broker.bootstrap_admin();
        broker.start();
        Self { broker, sasl }
    }

    fn trusting(provider: &Provider, settings: &[&str]) -> Self {
        let own = provider.settings();
        let is_kept = |own: &&str| {
            !settings
                .iter()
                .any(|it| it.split('=').next() == own.split('=').next())
        };
        Self::started(&Vec::from_iter(
            own.iter()
                .map(String::as_str)
                .filter(is_kept)
                .chain(settings.iter().copied()),
        ))
    }

    fn stranger(&self) -> Client {
        Client::connect(self.sasl.address).unwrap()
    }

    #[track_caller]
    fn client(&self, user: &str) -> Client {
        self.stranger().logged_in(user)
    }

    /// Creates the user too.
    #[track_caller]
    fn new_user(&self, user: &str) -> Client {
        self.client("admin").create_user(user);
        self.client(user)
    }
}

#[track_caller]
fn wait_for_log(broker: &Broker, words: &str) {
    wait_until(words, || broker.log().contains(words));
}
