// An OpenID provider on loopback, which gives JWTs for client credentials: provider.js PORT LIFETIME_SECONDS.
// Each line of its input names the keys to publish, of which the first signs. It answers each line once that is so.

import { generateKeyPairSync } from "node:crypto";
import { createServer } from "node:http";
import process from "node:process";
import { createInterface } from "node:readline";
import Provider from "oidc-provider";

const [port, lifetime] = process.argv.slice(2).map(Number);
const groupsByClient = { shop: ["shop-staff"], operator: ["kafka-admins"] };
const keys = new Map();

function key(kid) {
  if (!keys.has(kid)) {
    keys.set(kid, { ...generateKeyPairSync("rsa", { modulusLength: 2048 }).privateKey.export({ format: "jwk" }), kid });
  }
  return keys.get(kid);
}

const client = (id) => ({
  client_id: id,
  client_secret: `${id}-secret`,
  grant_types: ["client_credentials"],
  redirect_uris: [],
  response_types: [],
});

function provider(kids) {
  const resourceServer = { scope: "kafka", audience: "kafka", accessTokenFormat: "jwt", jwt: { sign: { kid: kids[0] } } };
  return new Provider(`http://127.0.0.1:${port}`, {
    clients: Object.keys(groupsByClient).map(client),
    jwks: { keys: kids.map(key) },
    ttl: { ClientCredentials: lifetime },
    extraTokenClaims: (_, token) => ({ groups: groupsByClient[token.clientId] }),
    features: {
      devInteractions: { enabled: false },
      clientCredentials: { enabled: true },
      resourceIndicators: { defaultResource: () => "urn:kafka", getResourceServerInfo: () => resourceServer },
    },
  });
}

let handle;
const server = createServer((request, response) => handle(request, response));
for await (const line of createInterface({ input: process.stdin })) {
  handle = provider(line.split(" ")).callback();
  if (!server.listening) {
    await new Promise((resolve) => server.listen(port, "127.0.0.1", resolve));
  }
  process.stdout.write("published\n");
}
process.exit();
