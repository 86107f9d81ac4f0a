// The tree of turns, as a list with its lines drawn beside it.

import { useEffect, useMemo, useRef } from "react";
import { isSalvage, referenceTo, sessionOf } from "../../../api/names";
import { setQuery } from "../../../app/router";
import { Badge, IconButton } from "../../../ui/controls";
import { count, When } from "../../../ui/format";
import { chunks, Lazy } from "../../../ui/Lazy";
import { useSession } from "../context";
import type { Family } from "./family";
import { describeOrigin, layOut, type Row } from "./tree";

const [ROW_HEIGHT, LANE_WIDTH, CHUNK_ROWS] = [56, 16, 25];
/** Further lanes are drawn on the last of these. */
const MAX_LANES = 10;
const COLOURS = 5;

/** `at` and `base` are the chosen checkpoints, as references. */
export function Rail({ family, at, base }: { family: Family; at: string; base: string }) {
  const [{ session, id }, pane] = [useSession(), useRef<HTMLElement>(null)];
  const rows = useMemo(() => layOut(family.checkpoints, session.head), [family, session.head]);
  const width =
    LANE_WIDTH *
      (1 +
        Math.min(
          rows.reduce((most, row) => Math.max(most, row.lane), 0),
          MAX_LANES - 1,
        )) +
    4;
  const chosen = rows.findIndex((row) => referenceTo(row.checkpoint.name) === at);
  useEffect(() => {
    const [element, top] = [pane.current, chosen * ROW_HEIGHT];
    if (element && (top < element.scrollTop || top > element.scrollTop + element.clientHeight))
      element.scrollTop = top - ROW_HEIGHT;
  }, [chosen, pane]);

  const draw = (row: Row) => {
    const { checkpoint } = row;
    const reference = referenceTo(checkpoint.name);
    const label = isSalvage(checkpoint)
      ? "salvage"
      : sessionOf(checkpoint.name) === id
        ? `@${checkpoint.turn}`
        : reference;
    return (
      <div key={checkpoint.name} className="turn" data-chosen={reference === at} data-base={reference === base}>
        <Lanes row={row} width={width} isHead={family.heads.has(checkpoint.name)} />
        <button
          type="button"
          data-row
          className="texts"
          aria-pressed={reference === at}
          onClick={(event) => setQuery(event.shiftKey ? { at, base: reference } : { at: reference, base: undefined })}
        >
          <span className="cut">
            {family.runs.get(checkpoint.name)?.prompt.slice(0, 200) || describeOrigin(checkpoint)}
          </span>
          <small className="cut">
            <code>{label}</code> ·{" "}
            {checkpoint.expired ? "expired" : checkpoint.parent ? count(checkpoint.changedFiles, "file") : "the start"}{" "}
            · <When time={checkpoint.createTime} />
          </small>
        </button>
        {checkpoint.name === session.head && <Badge tone="good">head</Badge>}
        {isSalvage(checkpoint) && <Badge tone="bad">failed</Badge>}
        {reference !== at && (
          <IconButton
            icon="diff"
            label={`Compare with ${reference}`}
            aria-pressed={reference === base}
            onClick={() => setQuery({ at, base: reference === base ? undefined : reference })}
          />
        )}
      </div>
    );
  };
  return (
    <section ref={pane} className="side rail" aria-label="Turns" data-scrolls>
      {chunks(rows, CHUNK_ROWS).map(({ start, items }) => (
        <Lazy key={start} height={items.length * ROW_HEIGHT} atFirst={start === 0}>
          {() => items.map(draw)}
        </Lazy>
      ))}
    </section>
  );
}

function Lanes({ row, width, isHead }: { row: Row; width: number; isHead: boolean }) {
  const x = (lane: number) => LANE_WIDTH * (Math.min(lane, MAX_LANES - 1) + 0.5) + 2;
  const colour = (lane: number) => `lane-${lane && 1 + ((lane - 1) % (COLOURS - 1))}`;
  const [own, middle] = [x(row.lane), ROW_HEIGHT / 2];
  return (
    <svg className="lanes" width={width} height={ROW_HEIGHT} aria-hidden="true">
      {row.passing.map((lane) => (
        <path key={lane} className={colour(lane)} d={`M${x(lane)} 0V${ROW_HEIGHT}`} />
      ))}
      {row.joining.map((lane) => (
        <path key={lane} className={colour(lane)} d={`M${x(lane)} 0v6Q${x(lane)} ${middle} ${own} ${middle}`} />
      ))}
      {row.hasParent && <path className={colour(row.lane)} d={`M${own} ${middle}V${ROW_HEIGHT}`} />}
      <circle
        className={`${colour(row.lane)} ${isHead ? "head" : ""} ${isSalvage(row.checkpoint) ? "salvage" : ""}`}
        cx={own}
        cy={middle}
        r={isHead ? 5 : 4}
      />
    </svg>
  );
}
