"""A simulated operator and downstream, which send random requests and retry after crashes."""

import itertools
from contextlib import contextmanager

import trio

from santi_estate.ceremonies import approvals, forks
from santi_estate.ids import new_id
from santi_estate.records import effects, inbox, receipts, souls, strands, zones
from santi_estate.values import TextPart

_WEIGHTS = {
    "send_message": 10,
    "send_interrupt": 2,
    "ingest_messages": 5,
    "stop_turn": 2,
    "stop_strand": 2,
    "withdraw_receipt": 2,
    "drive_strand": 2,
    "fork_strand": 1,
    "decide_approvals": 3,
    "resolve_effect": 1,
    "set_token_cap": 0.5,
    "crash_host": 0.5,
    "shut_down": 1,
}
# Quotes double in size when encoded. The last padding almost fills a small window.
_PADDINGS = [""] * 8 + ["word " * 40, "word " * 100, '"' * 200] * 2 + ['"' * 750]


class Clients:
    def __init__(self, host, world, checker, rng):
        self._host, self._world, self._checker, self._dice = host, world, checker, rng
        self._records = checker.records
        self._tags = (f"<m{number}>" for number in itertools.count())
        self._strands = []
        self._zone = None

    def create_fixtures(self, txn, reviewed):
        self._zone = zones.register_zone(txn, "zone", "zone:", "0" * 64)
        self._strands += [strands.create_strand(txn, souls.DEFAULT).id for _ in range(2)]
        strands.configure_strand(txn, self._strands[0], {"approvals": reviewed})

    async def run_actions(self, count):
        async with trio.open_nursery() as nursery:
            for name in self._dice.choices(list(_WEIGHTS), list(_WEIGHTS.values()), k=count):
                nursery.start_soon(getattr(self, name))
                await trio.sleep(self._dice.choice((0, 0, 0.002, 0.02, 0.2, 1)))

    async def wait_until_settled(self):
        """Remove the token cap and decide every approval, without waking or driving a strand."""
        if self._records.get("souls", souls.DEFAULT)["daily_tokens"]:
            await self._commit(souls.configure_soul, souls.DEFAULT, {"daily_tokens": None})
        for _ in range(200):
            await trio.sleep(20)
            await self.decide_approvals()
            if not self._list_receipts("accepted", "driving"):
                return

    async def drive_failed(self):
        for strand in sorted({each.strand for each in self._list_receipts("turn_failed")}):
            await self.drive_strand(strand)

    async def probe_slots(self, count):
        """Start `count` slow turns at once, on new strands."""
        strand_ids = await self._commit(
            lambda txn: [strands.create_strand(txn, souls.DEFAULT).id for _ in range(count)]
        )
        async with trio.open_nursery() as nursery:
            for strand in strand_ids:
                nursery.start_soon(self._send, strand, next(self._tags), "<probe>", False)

    async def send_message(self):
        await self._send(self._dice.choice(self._strands), *self._generate_message(), False)

    async def send_interrupt(self):
        strand, (tag, padding) = self._dice.choice(self._strands), self._generate_message()
        self._world.interrupting.add(tag)
        with self._track_request("stop", strand):
            await self._send(strand, tag, padding, True)

    async def ingest_messages(self):
        messages = [self._generate_message() for _ in range(self._dice.choice((1, 1, 3)))]
        items = [
            zones.Ingest(souls.DEFAULT, f"zone:{self._dice.choice('ab')}", tag + padding, tag)
            for tag, padding in messages
        ]
        stored = await self._commit(zones.ingest_items, self._zone, items)
        for item, receipt in zip(items, stored, strict=True):
            self._checker.check_acknowledged(item.request, receipt.id)
            if receipt.strand not in self._strands:
                self._strands.append(receipt.strand)

    async def stop_turn(self):
        if turn := self._choose_item(list(self._records.turns.values())[-3:]):
            with self._track_request("stop", turn["strand"]):
                await self._host.send_request(
                    lambda runtime: runtime.turn_commands.stop_turn(turn["id"])
                )
            self._checker.check_stopped(turn["id"])

    async def stop_strand(self):
        strand = self._dice.choice(self._strands)
        with self._track_request("stop", strand):
            stop = await self._host.send_request(
                lambda runtime: runtime.turn_commands.stop_strand(strand)
            )
            for turn in stop.stopping_turns if stop else ():
                self._checker.check_stopped(turn.id)

    async def withdraw_receipt(self):
        waiting = self._list_receipts("accepted", "turn_failed")
        if receipt := self._choose_item(waiting or self._records.receipts.values()):
            with self._track_request("withdraw", receipt.id):
                await self._commit(inbox.withdraw_receipt, receipt.id)

    async def drive_strand(self, strand=None):
        strand = strand or self._dice.choice(self._strands)
        with self._track_request("drive", strand):
            await self._host.send_request(
                lambda it: it.estate.commit(it.turn_commands.drive_strand, strand)
            )

    async def fork_strand(self):
        parent = self._dice.choice(self._strands)
        child = await self._commit(lambda txn: forks.fork_strand(txn, parent, new_id("ss")))
        self._strands.append(child.id)

    async def decide_approvals(self):
        pending = [each for each in self._records.effects.values() if each["approval"] == "pending"]
        for effect in self._dice.sample(pending, len(pending)):
            if self._dice.random() < 0.3:
                await self._commit(approvals.deny_effect, effect["id"], "no")
            else:
                with self._track_request("approve", effect["id"]):
                    await self._commit(approvals.approve_effect, effect["id"])

    async def resolve_effect(self):
        if effect := self._choose_item(self._records.effects.values()):
            await self._commit(effects.resolve_effect, effect["id"], "applied", "seen")

    async def set_token_cap(self):
        await self._commit(souls.configure_soul, souls.DEFAULT, {"daily_tokens": 1})

    async def crash_host(self):
        self._host.crash_runtime()

    async def shut_down(self):
        await self._host.shut_down(self._dice.choice((0, 0.05, 5)))

    async def _send(self, strand, tag, padding, interrupt):
        parts = [TextPart(tag + padding)]
        request = receipts.build_request(strand, tag, parts)
        receipt = await self._host.send_request(
            lambda runtime: runtime.turn_commands.send_message(
                strand, parts, request, interrupt=interrupt
            )
        )
        self._checker.check_acknowledged(tag, receipt.id)

    async def _commit(self, ceremony, *arguments):
        return await self._host.send_request(
            lambda runtime: runtime.estate.commit(ceremony, *arguments)
        )

    def _generate_message(self):
        tag, padding = next(self._tags), self._dice.choice(_PADDINGS)
        if padding is _PADDINGS[-1]:
            self._world.oversized.add(tag)
        return tag, padding

    def _list_receipts(self, *states):
        return [each for each in self._records.receipts.values() if each.states[-1] in states]

    def _choose_item(self, candidates):
        return self._dice.choice(list(candidates) or [None])

    @contextmanager
    def _track_request(self, verb, subject):
        self._world.pending_requests[verb, subject] += 1
        try:
            yield
        finally:
            self._world.pending_requests[verb, subject] -= 1
