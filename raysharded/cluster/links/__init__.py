"""One-way links that deliver each sender's messages in order and exactly once.

An outbox takes the `local` route if it can reach its inbox's Unix socket, and else `tcp`.
"""

from raysharded.cluster.links.boxes import Address, Inbox, Outbox, Received

__all__ = ["Address", "Inbox", "Outbox", "Received"]
