# What a container needs for the tools that run under bubblewrap; see docs/security.md.
#
#   docker compose -f docker-compose.yml -f deploy/sandbox.yml up --build
services:
  worker:
    security_opt: [seccomp=unconfined, apparmor=unconfined, systempaths=unconfined]
