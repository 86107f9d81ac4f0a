import { useWorkspace } from "../../app/context";
import { useTitle } from "../../app/router";
import { Tabs } from "../../ui/controls";
import { Empty } from "../../ui/states";
import { Audit } from "./Audit";
import { Environments } from "./Environments";
import { Runs } from "./Runs";
import { Schedules } from "./Schedules";
import { Tokens } from "./Tokens";
import { Usage } from "./Usage";
import { Webhooks } from "./Webhooks";

const FOR_ALL = { Runs, Usage, Schedules, Environments };
const FOR_ADMINISTRATORS = { Tokens, Webhooks, Audit };

export function Team({ tab }: { tab: string }) {
  const pages = Object.entries({ ...FOR_ALL, ...(useWorkspace().caller.isAdmin && FOR_ADMINISTRATORS) });
  const [title, Page] = pages.find(([text]) => text.toLowerCase() === tab) ?? [];
  useTitle(title ?? "Team");
  return (
    <div className="page broad" data-scrolls>
      <header className="page-head">
        <h1>Team</h1>
      </header>
      <Tabs
        label="Team"
        tabs={pages.map(([text]) => ({ to: `/team/${text.toLowerCase()}`, text, isCurrent: text === title }))}
      />
      {Page ? <Page /> : <Empty icon="search" title="There is no such page for you" />}
    </div>
  );
}
