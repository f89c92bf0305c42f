# The whole path on one machine: Kafka, a trigger, PostgreSQL, workers and the dashboard. See docs/guides/deploying.md.
name: nexjob

x-confined: &confined
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  tmpfs: [/tmp]
  restart: unless-stopped

x-environment: &environment
  NEXJOB_STORE: postgresql://nexjob@postgres/nexjob
  # Apart from the URL, where some of its characters would need escaping.
  PGPASSWORD: &postgres-password ${POSTGRES_PASSWORD:?choose a password for the database}
  KAFKA_SERVERS: kafka:19092

x-nexjob: &nexjob
  <<: *confined
  build:
    context: ..
    dockerfile: deploy/Dockerfile
    additional_contexts:
      project: ${PROJECT:-./shop}
  init: true
  environment: *environment
  # Ten seconds more than the app's shutdown_timeout.
  stop_grace_period: 40s
  depends_on:
    migrate: {condition: service_completed_successfully}
  healthcheck:
    test: [CMD, python, -c, "import sys, urllib.request as web; web.urlopen(sys.argv[1])", "http://127.0.0.1:9464/readyz"]
    interval: 10s
    start_period: 30s

x-kafka: &kafka
  <<: *confined
  image: apache/kafka:4.3.1
  user: appuser
  # Its compression libraries are unpacked there.
  tmpfs: ["/tmp:exec"]

services:
  trigger:
    <<: *nexjob
    command: [trigger, --monitor, "0.0.0.0:9464"]
    depends_on:
      migrate: {condition: service_completed_successfully}
      topic: {condition: service_completed_successfully}

  worker:
    <<: *nexjob
    command: [worker, --monitor, "0.0.0.0:9464"]
    deploy: {replicas: 2}

  dashboard:
    <<: *nexjob
    command: [dashboard, --host, 0.0.0.0, --port, "5005"]
    environment:
      <<: *environment
      NEXJOB_DASHBOARD_PASSWORD: ${DASHBOARD_PASSWORD:?choose a password for the dashboard}
    ports: ["127.0.0.1:5005:5005"]
    healthcheck:
      test: [CMD, python, -c, "import sys, urllib.request as web; web.urlopen(sys.argv[1])", "http://127.0.0.1:5005/readyz"]
      interval: 10s
      start_period: 30s

  migrate:
    <<: *nexjob
    command: [migrate]
    restart: "no"
    healthcheck: {disable: true}
    depends_on:
      postgres: {condition: service_healthy}

  postgres:
    <<: *confined
    image: postgres:17
    user: postgres
    environment:
      POSTGRES_USER: nexjob
      POSTGRES_PASSWORD: *postgres-password
    tmpfs: [/tmp, "/var/run/postgresql:mode=1777"]
    shm_size: 256m
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      # Over TCP, since the server that makes a new database answers only on its socket.
      test: [CMD, pg_isready, --host, 127.0.0.1, --port, "5432"]
      interval: 5s
      start_period: 60s

  kafka:
    <<: *kafka
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: INSIDE://:19092,OUTSIDE://:9092,CONTROLLER://localhost:9093
      KAFKA_ADVERTISED_LISTENERS: INSIDE://kafka:19092,OUTSIDE://127.0.0.1:9092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: INSIDE:PLAINTEXT,OUTSIDE:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: INSIDE
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
      KAFKA_LOG_DIRS: /var/lib/kafka/data/topics
      LOG_DIR: /var/lib/kafka/data/logs
    ports: ["127.0.0.1:9092:9092"]
    # The image writes its settings to the second as it starts.
    volumes: ["kafka:/var/lib/kafka/data", /opt/kafka/config]

  # Waits for the broker. NexJob itself never makes a topic.
  topic:
    <<: *kafka
    command: [/opt/kafka/bin/kafka-topics.sh, --bootstrap-server, "kafka:19092",
              --create, --if-not-exists, --topic, orders, --partitions, "4"]
    restart: "no"
    depends_on: [kafka]

volumes:
  kafka:
  postgres:
