import type { ReactNode } from "react";
import type { Listed } from "../api/hooks";
import { Await, More } from "./states";

/** A heading, a cell, and that cell's class. */
export type Column<T> = [string, (row: T) => ReactNode, ("main" | "number" | "actions")?];

/** On a narrow screen each row becomes a card, whose cells show their own headings. */
export function Table<T>({
  list,
  columns,
  empty,
  keyOf,
}: {
  list: Listed<T>;
  columns: Column<T>[];
  empty: ReactNode;
  keyOf: (row: T, index: number) => string;
}) {
  return (
    <Await loaded={list}>
      {(rows) =>
        rows.length === 0 ? (
          empty
        ) : (
          <>
            <div className="card table">
              <table>
                <thead>
                  <tr>
                    {columns.map(([heading, , kind]) => (
                      <th key={heading} className={kind}>
                        <span>{heading}</span>
                      </th>
                    ))}
                  </tr>
                </thead>
                <tbody>
                  {rows.map((row, index) => (
                    <tr key={keyOf(row, index)}>
                      {columns.map(([heading, cell, kind]) => (
                        <td key={heading} className={kind} data-heading={heading}>
                          {cell(row)}
                        </td>
                      ))}
                    </tr>
                  ))}
                </tbody>
              </table>
            </div>
            <More list={list} />
          </>
        )
      }
    </Await>
  );
}
