"""The process of an actor, which is a rollout worker."""

import os

from offbeat.rollout.actor_service import ActorService
from offbeat.runtime.process_setup import collect_garbage_rarely
from offbeat.runtime.service import main

if __name__ == "__main__":
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # it encodes one prompt at a time
    collect_garbage_rarely()
    main(ActorService)
