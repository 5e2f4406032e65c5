# Two replicas on PostgreSQL, behind nginx. See docs/deploy.md.
name: smallfirst

x-replica: &replica
  build: { context: .., dockerfile: deploy/Dockerfile }
  command: [serve, -m, "${MODEL:?such as openai:gpt-6-sol}", --host, 0.0.0.0, --home, /data/home, --auto]
  environment:
    OPENAI_API_KEY: ${OPENAI_API_KEY:-}
    ANTHROPIC_API_KEY: ${ANTHROPIC_API_KEY:-}
    SMALLFIRST_API_KEY: ${SMALLFIRST_API_KEY:?the key for your clients}
    SMALLFIRST_READ_KEY: ${SMALLFIRST_READ_KEY:-}
    SMALLFIRST_DATABASE: postgresql://smallfirst@database/smallfirst
    PGPASSWORD: ${DATABASE_PASSWORD:?any long secret}
  volumes: [home:/data]
  depends_on:
    database: { condition: service_healthy }
  stop_grace_period: 200s # the drain, then requests, audits and the last write
  restart: unless-stopped

services:
  one: *replica
  two: *replica

  database:
    image: postgres:17
    environment:
      POSTGRES_USER: smallfirst
      POSTGRES_PASSWORD: ${DATABASE_PASSWORD:?any long secret}
    volumes: [database:/var/lib/postgresql/data]
    healthcheck:
      test: [CMD, pg_isready, -h, 127.0.0.1, -U, smallfirst]
      interval: 2s
      retries: 30
    restart: unless-stopped

  nginx:
    image: nginx:1.28
    ports: ["127.0.0.1:8000:8000"]
    volumes: [./nginx.conf:/etc/nginx/conf.d/default.conf:ro]
    depends_on: [one, two]
    restart: unless-stopped

volumes:
  home:
  database:
