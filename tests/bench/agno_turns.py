"""Times the same kinds of turn in Agno, with its echo harness, and prints the samples as JSON.

Usage: agno_turns.py IMAGE DATABASE_URL [WORKSPACE]
"""
# mypy: disable-error-code="import-not-found"

import asyncio
import json
import secrets
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from agno.db.postgres import PostgresDb
from agno.sandbox.checkpoint import FileCheckpointStore
from agno.sandbox.coordinator import SandboxCoordinator
from agno.sandbox.docker import DockerSandbox

AGENT = "bench"
REPEATS = 3


class Session:
    """One Agno session in a namespace of its own."""

    def __init__(self, image: str, database: str, store: Path) -> None:
        self.name = f"bench-{secrets.token_hex(4)}"
        # HTTP is the faster of its two transports.
        route = {"network": "bridge", "runtime_port": 8000}
        sandbox = DockerSandbox(image, namespace=self.name, workspace_mb=2048, memory_mb=4096, **route)
        checkpoints = sandbox.checkpoint_transfer(FileCheckpointStore(store))
        self.coordinator = SandboxCoordinator(
            PostgresDb(db_url=database), sandbox, checkpoints, retain_checkpoints=None
        )

    async def turn(self) -> float:
        began = time.perf_counter()
        run = await self.coordinator.arun(
            self.name,
            agent_id=AGENT,
            run_id=secrets.token_hex(8),
            input="edit",
            sdk="fixture",
            env={"AGNO_SANDBOX_TEST_RUNTIME": "1"},
        )
        if run.status.value != "COMPLETED":
            sys.exit(f"Agno's turn failed: {run.content}")
        return time.perf_counter() - began

    async def drop_sandbox(self) -> None:
        await self.coordinator.aretire_computer(self.name, agent_id=AGENT)

    def fill(self, workspace: str) -> None:
        script = """
            id=$(docker ps --quiet --filter "label=io.agno.sandbox.namespace=$1")
            docker unpause "$id" && tar -C "$2" -c . | docker exec -i "$id" tar -C /workspace -x && docker pause "$id"
        """
        subprocess.run(["sh", "-c", script, "fill", self.name, workspace], check=True, capture_output=True)


def size_of(store: Path) -> int:
    return sum(file.stat().st_size for file in store.rglob("*") if file.is_file())


async def measure(image: str, database: str, workspace: str | None) -> dict[str, list[float]]:
    samples: dict[str, list[float]] = {"first": [], "capture": [], "warm": [], "bytes": [], "cold": []}
    for _ in range(REPEATS):
        with tempfile.TemporaryDirectory() as folder:
            session = Session(image, database, Path(folder))
            try:
                samples["first"].append(await session.turn())
                if workspace:
                    session.fill(workspace)
                    samples["capture"].append(await session.turn())
                before = size_of(Path(folder))
                samples["warm"].append(await session.turn())
                samples["bytes"].append(size_of(Path(folder)) - before)
                await session.drop_sandbox()
                samples["cold"].append(await session.turn())
            finally:
                await session.drop_sandbox()
    return samples


def main() -> None:
    image, database, *workspace = sys.argv[1:]
    print(json.dumps(asyncio.run(measure(image, database, workspace[0] if workspace else None))))


if __name__ == "__main__":
    main()
