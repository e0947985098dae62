"""The calls about a run that no restore takes back."""

from __future__ import annotations

from collections.abc import Mapping

from ._options import constant, milliseconds
from ._results import Escalation, Evidence, Message
from ._transport import Transport
from .v1 import turnpoint_pb2 as pb


class Overseen:
    name: str
    agent: str
    _transport: Transport

    async def proxy(self) -> dict[str, str]:
        """The variables that point OpenAI's and Anthropic's clients at the LLM proxy."""
        request = pb.GetProxyRequest(sandbox=self.name, agent=self.agent)
        answer = await self._transport.call("Oversight/GetProxy", request, pb.GetProxyResponse)
        return dict(answer.variables)

    async def messages(self, search: str = "") -> list[Message]:
        """All that was said to and by the model and holds this text, oldest first."""
        found: list[Message] = []
        while page := (await self._read(search, found[-1].number if found else 0)).messages:
            found += [Message(it.number, it.agent, it.turn, it.role, it.text) for it in page]
        return found

    async def log(self, role: str, text: str) -> None:
        """Adds a message that did not pass through the proxy."""
        messages = [pb.LoggedMessage(role=role, text=text)]
        request = pb.LogMessagesRequest(sandbox=self.name, agent=self.agent, messages=messages)
        await self._transport.call("Oversight/LogMessages", request, pb.Done)

    async def notes(self, search: str = "") -> dict[str, str]:
        return dict((await self._read(search, 0)).notes)

    async def pin_note(self, name: str, text: str | None) -> None:
        """`None` takes it off."""
        request = pb.PinNoteRequest(sandbox=self.name, name=name, text=text)
        await self._transport.call("Oversight/PinNote", request, pb.Done)

    async def set_references(self, versions: Mapping[str, str]) -> None:
        """Says which version some outside things are at now."""
        request = pb.SetReferencesRequest(sandbox=self.name, references=versions)
        await self._transport.call("Oversight/SetReferences", request, pb.Done)

    async def give_evidence(
        self,
        kind: str,
        turn: int,
        *,
        passed: bool = True,
        files: bool = False,
        references: Mapping[str, str] | None = None,
        expire: float | None = None,
        note: str = "",
    ) -> Evidence:
        """Records a finding about all that a turn saved, or with `files` about its files alone."""
        request = pb.GiveEvidenceRequest(
            sandbox=self.name,
            turn=turn,
            kind=kind,
            failed=not passed,
            files=files,
            references=references,
            lifetime_ms=milliseconds(expire),
            note=note,
        )
        given = await self._transport.call("Oversight/GiveEvidence", request, pb.Evidence)
        return Evidence._of(given)

    async def revoke_evidence(self, id: int) -> None:
        request = pb.RevokeEvidenceRequest(sandbox=self.name, id=id)
        await self._transport.call("Oversight/RevokeEvidence", request, pb.Evidence)

    async def evidence(self) -> list[Evidence]:
        request, kind = pb.ListEvidenceRequest(sandbox=self.name), pb.ListEvidenceResponse
        answer = await self._transport.call("Oversight/ListEvidence", request, kind)
        return [Evidence._of(it) for it in answer.evidence]

    async def heartbeat(self, *, last: bool = False) -> None:
        """After one, a watch on heartbeats expects more, until the `last`."""
        request = pb.HeartbeatRequest(sandbox=self.name, agent=self.agent, last=last)
        await self._transport.call("Oversight/Heartbeat", request, pb.Done)

    async def take_over(self) -> str:
        """Fences every handle on this agent, this one too. Returns the `agent` to open it as."""
        request = pb.TakeOverRequest(sandbox=self.name, agent=self.agent)
        answer = await self._transport.call("Oversight/TakeOver", request, pb.TakeOverResponse)
        return answer.agent

    async def escalation(self) -> Escalation | None:
        """The one that the sandbox is parked for."""
        return next((it for it in await self.escalations() if not it.choices), None)

    async def escalations(self) -> list[Escalation]:
        """All that are open, oldest first."""
        request, kind = pb.ListEscalationsRequest(sandbox=self.name), pb.ListEscalationsResponse
        answer = await self._transport.call("Oversight/ListEscalations", request, kind)
        return [Escalation._of(it) for it in answer.escalations]

    async def decide(
        self,
        id: int,
        choice: str,
        *,
        result: bytes = b"",
        effect: int | None = None,
        note: str = "",
    ) -> None:
        """Answers an escalation about effects. `done` may have a result, and `same` an effect."""
        request = pb.ResolveRequest(
            sandbox=self.name,
            id=id,
            decision=constant(pb.Decision, "DECISION", choice),
            result=result,
            effect=effect,
            note=note,
        )
        await self._transport.call("Oversight/Resolve", request, pb.Escalation)

    async def resolve(self, id: int, turn: int | None = None, *, note: str = "") -> None:
        """Lets the run go on: from that turn, or else as its policy now allows."""
        request = pb.ResolveRequest(sandbox=self.name, id=id, turn=turn, note=note)
        await self._transport.call("Oversight/Resolve", request, pb.Escalation)

    async def _read(self, search: str, after: int) -> pb.ReadMessagesResponse:
        request = pb.ReadMessagesRequest(sandbox=self.name, after=after, search=search)
        kind = pb.ReadMessagesResponse
        return await self._transport.call("Oversight/ReadMessages", request, kind)
