"""A real OpenID provider, a broker of either kind that trusts it, and the settings that clients need for it."""

import subprocess

from .brokers import Kafka, free_ports
from .paths import CLIENTS, LOGS

_OAUTH = "org.apache.kafka.common.security.oauthbearer"


class Provider:
    """Its clients are `shop`, in the group `shop-staff`, and `operator`, in `kafka-admins`. Secrets are ID-secret."""

    def __init__(self, lifetime_s: int) -> None:
        (port,) = free_ports(1)
        self.issuer = f"http://127.0.0.1:{port}"
        command = ["node", CLIENTS / "node/provider.js", str(port), str(lifetime_s)]
        with (LOGS / "oidc-provider.log").open("ab") as log:
            # It ends with its input.
            self._process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, text=True, bufsize=1
            )
        self.publish("first")

    def publish(self, *keys: str) -> None:
        """The first of them signs from now on."""
        print(*keys, file=self._process.stdin)
        assert "published\n" in self._process.stdout, "see oidc-provider.log"

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()

    def secure(self, broker) -> str:
        """Gives a broker that has yet to start a listener for tokens, and returns its address."""
        address = f"127.0.0.1:{free_ports(1)[0]}"
        broker.settings |= {
            "sasl.enabled.mechanisms": "OAUTHBEARER",
            "sasl.oauthbearer.jwks.endpoint.url": f"{self.issuer}/jwks",
            "sasl.oauthbearer.expected.issuer": self.issuer,
            "sasl.oauthbearer.expected.audience": "kafka",
            # Without it, Kafka lets a session outlast its token.
            "connections.max.reauth.ms": 3_600_000,
        }
        if not isinstance(broker, Kafka):
            broker.flags.append(f"--listen=sasl_plaintext://{address}")
            return address
        usual = f"PLAINTEXT://{broker.address},CONTROLLER://127.0.0.1:{broker.peer_port}"
        listener = "listener.name.sasl_plaintext.oauthbearer.sasl"
        broker.settings |= {
            "listeners": f"{usual},SASL_PLAINTEXT://{address}",
            "listener.security.protocol.map": "CONTROLLER:PLAINTEXT,PLAINTEXT:PLAINTEXT,SASL_PLAINTEXT:SASL_PLAINTEXT",
            f"{listener}.jaas.config": f"{_OAUTH}.OAuthBearerLoginModule required;",
            f"{listener}.server.callback.handler.class": f"{_OAUTH}.OAuthBearerValidatorCallbackHandler",
        }
        broker.java_options.append(f"-Dorg.apache.kafka.sasl.oauthbearer.allowed.urls={self.issuer}/jwks")
        return address

    def java_option(self) -> str:
        return f"-Dorg.apache.kafka.sasl.oauthbearer.allowed.urls={self.issuer}/token"

    def settings(self, client: str) -> dict[str, str]:
        settings = {
            "security.protocol": "SASL_PLAINTEXT",
            "sasl.mechanism": "OAUTHBEARER",
            "sasl.oauthbearer.token.endpoint.url": f"{self.issuer}/token",
        }
        if client == "java":
            return settings | {
                "sasl.login.callback.handler.class": f"{_OAUTH}.OAuthBearerLoginCallbackHandler",
                "sasl.jaas.config": f"{_OAUTH}.OAuthBearerLoginModule required;",
                "sasl.oauthbearer.client.credentials.client.id": "shop",
                "sasl.oauthbearer.client.credentials.client.secret": "shop-secret",
            }
        return settings | {
            "sasl.oauthbearer.method": "oidc",
            "sasl.oauthbearer.client.id": "shop",
            "sasl.oauthbearer.client.secret": "shop-secret",
        }
