// Draws what an agent said and did.

import { memo, type ReactNode, useEffect, useRef, useState } from "react";
import type { Checklist, ToolCall, ToolResult } from "../../../api/types";
import { Link, sessionUrl } from "../../../app/router";
import { Edit } from "../../../diff/Files";
import { RequestCard } from "../../../runs/RequestCard";
import { iconOf, indented, subjectOf } from "../../../runs/tools";
import { Markdown } from "../../../text/Markdown";
import { Output } from "../../../text/Output";
import { Revealed } from "../../../text/Revealed";
import { Badge } from "../../../ui/controls";
import { sentence } from "../../../ui/format";
import { Icon, type IconName } from "../../../ui/Icon";
import { useSession } from "../context";
import type { Item, Thread } from "./transcript";

/** An edit with more lines than this begins folded. */
const OPEN_PATCH_LINES = 40;

/** `linked` is the event that the URL names, or 0. */
type Place = { run: string; isLive: boolean; linked: number };

export function Items({ thread, ...place }: { thread: Thread } & Place) {
  return (
    <>
      {thread.isCut && (
        <p className="note">
          Earlier events are left out. <code>cairn watch {place.run}</code> has them all.
        </p>
      )}
      {[...thread.items].map(([key, item]) => (
        <Entry key={key} item={item} {...place} />
      ))}
    </>
  );
}

const Entry = memo(({ item, ...place }: { item: Item } & Place) => {
  const [{ session }, element] = [useSession(), useRef<HTMLDivElement>(null)];
  const isLinked = place.linked === item.sequence;
  useEffect(() => {
    if (isLinked) element.current?.scrollIntoView({ block: "center" });
  }, [isLinked, element]);
  return (
    <div ref={element} className={`entry ${item.kind}`} aria-current={isLinked || undefined}>
      <Body item={item} {...place} />
      <Link
        className="anchor"
        aria-label="Link to this event"
        to={sessionUrl(session.owner, session.name, "", { run: place.run, event: String(item.sequence) })}
      >
        <Icon name="link" />
      </Link>
    </div>
  );
});

function Body({ item, ...place }: { item: Item } & Place) {
  const { owner, canWrite, isScript } = useSession();
  const isLinked = place.linked === item.sequence;
  switch (item.kind) {
    case "text":
      return isScript ? <Output text={item.text} /> : <Markdown text={item.text} />;
    case "reasoning":
      return (
        <Fold icon="spark" name="Reasoning" subject={item.text} isOpenAtFirst={isLinked}>
          {() => <Markdown text={item.text} />}
        </Fold>
      );
    case "note":
      return <Output className="note" text={item.text} />;
    case "tool":
      return <Tool call={item.call} result={item.result} isLive={place.isLive} isLinked={isLinked} />;
    case "steer":
      return (
        <div className="said">
          <small>{item.steer.author} steered</small>
          <p>{item.steer.text}</p>
        </div>
      );
    case "interrupt":
      return (
        <p className="note">
          <Icon name="stop" />
          {item.interrupt.message ? sentence(item.interrupt.message) : `${item.interrupt.author} interrupted the turn.`}
        </p>
      );
    case "host":
      return (
        <p className="note">
          <Icon name="globe" />
          <span>
            {sentence(item.refusal.message)}{" "}
            {item.refusal.remedy && (
              <>
                To allow it: <code>{item.refusal.remedy}</code>
              </>
            )}
          </span>
        </p>
      );
    case "checklist":
      return <Plan checklist={item.checklist} />;
    case "request":
      return <RequestCard request={item.request} owner={owner} canAnswer={canWrite} />;
    case "agent": {
      const mark = item.ended
        ? item.ended !== "completed" && <Badge tone="bad">{item.ended}</Badge>
        : place.isLive && <span className="spinner" />;
      return (
        <Fold icon="fork" name="Sub-agent" subject={item.name} mark={mark} isOpenAtFirst>
          {() => (
            <div className="nested">
              {item.task && (
                <Fold icon="comment" name="Task" subject={item.task} isOpenAtFirst={false}>
                  {() => <Markdown text={item.task} />}
                </Fold>
              )}
              <Items thread={item.thread} {...place} />
            </div>
          )}
        </Fold>
      );
    }
  }
}

function Tool({
  call,
  result,
  isLive,
  isLinked,
}: {
  call: ToolCall;
  result?: ToolResult;
  isLive: boolean;
  isLinked: boolean;
}) {
  const mark = result ? result.isError && <Badge tone="bad">failed</Badge> : isLive && <span className="spinner" />;
  const isShortEdit = call.patch !== "" && call.patch.split("\n").length <= OPEN_PATCH_LINES;
  const isCommand = iconOf(call.tool) === "terminal";
  return (
    <Fold
      icon={iconOf(call.tool)}
      name={call.tool}
      subject={subjectOf(call)}
      isCode
      mark={mark}
      isOpenAtFirst={isShortEdit || isLinked}
    >
      {() => (
        <>
          {call.patch ? (
            <Edit patch={call.patch} isNamed />
          ) : (
            <pre className="output">
              <Revealed text={isCommand ? `$ ${subjectOf(call)}` : indented(call.input)} />
            </pre>
          )}
          {result?.output && (result.isError || !call.patch) && <Output text={result.output} />}
          {(call.truncated || result?.truncated) && <p className="note">It was too long to keep whole.</p>}
        </>
      )}
    </Fold>
  );
}

type FoldProps = {
  icon: IconName;
  name: string;
  subject: string;
  isCode?: boolean;
  mark?: ReactNode;
  isOpenAtFirst: boolean;
  children: () => ReactNode;
};

function Fold({ icon, name, subject, isCode, mark, isOpenAtFirst, children }: FoldProps) {
  const [isOpen, setIsOpen] = useState(isOpenAtFirst);
  return (
    <>
      <button type="button" className="fold" aria-expanded={isOpen} onClick={() => setIsOpen(!isOpen)}>
        <Icon name={icon} />
        <span className="name cut">{name}</span>
        <span className={isCode ? "cut subject code" : "cut subject"}>
          {isCode ? <Revealed text={subject.slice(0, 200)} /> : subject.slice(0, 200)}
        </span>
        {mark}
        <Icon name="chevron" />
      </button>
      {isOpen && <div className="unfolded">{children()}</div>}
    </>
  );
}

function Plan({ checklist }: { checklist: Checklist }) {
  const items = checklist.items.map((item, position) => ({ ...item, position }));
  return (
    <ul className="plan" aria-label="The agent's plan">
      {items.map(({ text, state, position }) => (
        <li key={position} data-state={state}>
          <span className="box">{state === "ITEM_STATE_COMPLETED" && <Icon name="check" />}</span>
          {text}
        </li>
      ))}
    </ul>
  );
}
