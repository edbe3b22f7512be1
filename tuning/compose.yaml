# Three nodes on one host: docker compose --file tuning/compose.yaml up
# Clients on the host use 127.0.0.1:9092 to 9094, and other containers one:19092, two:19092 and three:19092.
name: ringlane

x-node: &node
  build:
    context: ..
    dockerfile: tuning/Dockerfile
  security_opt:
    - seccomp=./seccomp.json
  cap_drop: [ALL]
  ulimits:
    memlock: 67108864
  mem_limit: 1g
  # Under a quota a shard is not pinned, so the three do not all take the first CPU.
  cpus: 1
  stop_grace_period: 15s
  restart: unless-stopped
  environment:
    RINGLANE_VOTERS: 1@one:9192,2@two:9192,3@three:9192
    RINGLANE_LISTEN: 0.0.0.0:9092,0.0.0.0:19092
    RINGLANE_CLUSTER_LISTEN: 0.0.0.0:9192

services:
  one:
    <<: *node
    command: serve --node-id 1 --advertise 127.0.0.1:9092 --advertise one:19092
    ports: ["127.0.0.1:9092:9092", "127.0.0.1:9644:9644"]
    volumes: ["one:/var/lib/ringlane"]

  two:
    <<: *node
    command: serve --node-id 2 --advertise 127.0.0.1:9093 --advertise two:19092
    ports: ["127.0.0.1:9093:9092", "127.0.0.1:9645:9644"]
    volumes: ["two:/var/lib/ringlane"]

  three:
    <<: *node
    command: serve --node-id 3 --advertise 127.0.0.1:9094 --advertise three:19092
    ports: ["127.0.0.1:9094:9092", "127.0.0.1:9646:9644"]
    volumes: ["three:/var/lib/ringlane"]

volumes:
  one:
  two:
  three:
