import { call } from "../../api/connect";
import { useList } from "../../api/hooks";
import { useLocation } from "../../app/router";
import { date } from "../../ui/format";
import { Empty } from "../../ui/states";
import { Table } from "../../ui/Table";
import { Filter, Two } from "./parts";

const KINDS = [
  "token",
  "session",
  "run",
  "request",
  "visit",
  "checkpoint",
  "publish",
  "schedule",
  "webhook",
  "configuration",
  "owner",
];

export function Audit() {
  const action = useLocation().query.get("action") ?? "";
  const list = useList(action, 100, (page, signal) =>
    call("ListAuditRecords", { ...page, action }, { signal }).then((it) => [it.records, it.nextPageToken]),
  );
  return (
    <>
      <div className="filters">
        <Filter
          name="action"
          label="Kind"
          choices={[["", "Every kind"], ...KINDS.map((kind): [string, string] => [kind, kind])]}
        />
      </div>
      <Table
        list={list}
        keyOf={(_, index) => String(index)}
        empty={<Empty icon="list" title="Nothing of this kind is on record" />}
        columns={[
          ["Subject", ({ subject, detail }) => <Two first={subject} second={detail} />, "main"],
          ["Action", (record) => <code>{record.action}</code>],
          ["By", ({ author }) => author || "the server"],
          ["Owner", ({ owner }) => owner],
          ["When", ({ createTime }) => createTime && date(createTime)],
        ]}
      />
    </>
  );
}
