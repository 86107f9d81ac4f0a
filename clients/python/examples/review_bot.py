"""Reviews a branch, and exits with 1 if the review has found something that blocks it.

Usage: review_bot.py AGENT BRANCH [INSTRUCTIONS]
"""

import sys

from cairn_sdk import Cairn, deny
from cairn_sdk.types import Answer, Request
from pydantic import BaseModel

RULES = {
    "errors": "An error names its cause and its remedy.",
    "tests": "Each fix comes with a test that fails without it.",
}


class Finding(BaseModel):
    path: str
    line: int
    problem: str
    blocking: bool


class Review(BaseModel):
    summary: str
    findings: list[Finding]


def team_rule(topic: str) -> str:
    """Returns the team's rule on a topic: errors or tests."""
    return RULES[topic]


def refuse(request: Request) -> Answer:
    return deny("Nobody is here to ask. Review by reading, and change nothing.")


def main(agent: str, branch: str, instructions: str = "Look for faults, and not for matters of taste.") -> int:
    session = Cairn().session(agent=agent, branch=branch)
    prompt = f"Review the last commit of this branch against the team's rules.\n{instructions}"
    review = session.run(prompt, output=Review, tools=[team_rule], on_request=refuse, metadata={"bot": "review"}).output
    print(review.summary)
    for finding in review.findings:
        print(f"{finding.path}:{finding.line}: {finding.problem}")
    return int(any(finding.blocking for finding in review.findings))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
