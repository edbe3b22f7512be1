//! The weakest authentication that the Kafka listeners would ask of a caller of an HTTP port.

use std::net::IpAddr;

/// Weakest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Authentication {
    Anonymous,
    Password,
    /// A client's certificate, which the registry takes and the admin port does not.
    Certificate,
}

#[derive(Clone, Copy, Debug)]
pub struct KafkaListener {
    pub bound_to: IpAddr,
    pub authentication: Authentication,
    pub takes_certificates: bool,
}

impl KafkaListener {
    /// `called` is the address of this host at which the caller reached the admin port.
    fn is_reached(&self, caller: IpAddr, called: IpAddr) -> bool {
        let (bound_to, called) = (self.bound_to.to_canonical(), called.to_canonical());
        // A socket on `::` takes IPv4 too, but one on `0.0.0.0` takes no IPv6.
        let is_wildcard = bound_to.is_unspecified() && (bound_to.is_ipv6() || called.is_ipv4());
        caller.to_canonical().is_loopback() || is_wildcard || bound_to == called
    }
}

/// `None` if the caller reaches no listener.
pub(super) fn weakest(
    listeners: &[KafkaListener],
    caller: IpAddr,
    called: IpAddr,
) -> Option<Authentication> {
    let reached = listeners.iter().filter(|it| it.is_reached(caller, called));
    reached.map(|it| it.authentication).min()
}

/// Whether the caller reaches a listener that would know it by its certificate.
pub(super) fn takes_certificates(
    listeners: &[KafkaListener],
    caller: IpAddr,
    called: IpAddr,
) -> bool {
    listeners
        .iter()
        .any(|it| it.takes_certificates && it.is_reached(caller, called))
}

#[cfg(test)]
mod tests {
    use super::Authentication::*;
    use super::*;

    #[test]
    fn a_certificate_counts_only_for_callers_that_reach_a_listener_that_takes_it() {
        let ip = |text: &str| text.parse().unwrap();
        let listeners =
            [("192.0.2.1", Certificate), ("::", Password)].map(|(address, authentication)| {
                KafkaListener {
                    bound_to: ip(address),
                    takes_certificates: authentication == Certificate,
                    authentication,
                }
            });
        assert!(takes_certificates(
            &listeners,
            ip("192.0.2.9"),
            ip("192.0.2.1")
        ));
        assert!(!takes_certificates(
            &listeners,
            ip("198.51.100.9"),
            ip("198.51.100.1")
        ));
    }

    #[test]
    fn an_anonymous_listener_counts_only_for_callers_that_reach_it() {
        for (bound_to, caller, called, expected) in [
            ("127.0.0.1", "127.0.0.1", "127.0.0.1", Anonymous),
            (
                "127.0.0.1",
                "::ffff:127.0.0.1",
                "::ffff:127.0.0.1",
                Anonymous,
            ),
            ("127.0.0.1", "192.0.2.9", "192.0.2.1", Password),
            ("::1", "2001:db8::9", "2001:db8::1", Password),
            ("0.0.0.0", "192.0.2.9", "192.0.2.1", Anonymous),
            ("0.0.0.0", "::ffff:192.0.2.9", "::ffff:192.0.2.1", Anonymous),
            ("0.0.0.0", "2001:db8::9", "2001:db8::1", Password),
            ("::", "192.0.2.9", "192.0.2.1", Anonymous),
            ("192.0.2.1", "192.0.2.9", "192.0.2.1", Anonymous),
            ("192.0.2.1", "198.51.100.9", "198.51.100.1", Password),
            ("192.0.2.1", "::1", "::1", Anonymous),
        ] {
            let ip = |text: &str| text.parse().unwrap();
            let listeners = [(bound_to, Anonymous), ("::", Password), ("::", Certificate)].map(
                |(address, authentication)| KafkaListener {
                    bound_to: ip(address),
                    takes_certificates: false,
                    authentication,
                },
            );
            assert_eq!(
                weakest(&listeners, ip(caller), ip(called)),
                Some(expected),
                "{caller} at {called}, with a listener on {bound_to}"
            );
        }
    }
}
