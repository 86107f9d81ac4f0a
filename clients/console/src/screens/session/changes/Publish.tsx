import { useState } from "react";
import { call, reasonOf } from "../../../api/connect";
import { useAction } from "../../../api/hooks";
import { newId, pathText, referenceTo } from "../../../api/names";
import type { PublishResponse } from "../../../api/types";
import { useWorkspace } from "../../../app/context";
import { navigate, sessionUrl } from "../../../app/router";
import { Button, Check, Field, Outside } from "../../../ui/controls";
import { Dialog, FormDialog, type Values } from "../../../ui/Dialog";
import { Problem } from "../../../ui/states";
import { toast, toastFailure } from "../../../ui/Toasts";
import { useSession } from "../context";

/** `checkpoint` is the one whose changes are on the screen, so that what is pushed is what was reviewed. */
export function Publish({ checkpoint }: { checkpoint: string }) {
  const [{ session, id, owner }, { refresh }, reviewing] = [useSession(), useWorkspace(), useAction()];
  const [asked, setAsked] = useState<string>();
  const [published, setPublished] = useState<PublishResponse>();
  const [diverged, setDiverged] = useState<{ branch: string }>();

  const publish = async (value: Values) => {
    const request = {
      checkpoint: asked,
      branch: value("branch"),
      title: value("title"),
      pullRequest: Boolean(value("pull")),
    };
    try {
      setPublished(await call("Publish", request, { owner }));
      refresh();
    } catch (error) {
      setDiverged(reasonOf(error) === "branch_diverged" ? request : undefined);
      throw error;
    }
  };
  const addressReview = async () => {
    const { run } = await call("AddressReview", { session: id, runId: newId() }, { owner });
    if (run) navigate(sessionUrl(session.owner, id));
    else toast("The pull request has no new comment and no failed check.");
  };
  const close = () => {
    setAsked(undefined);
    setDiverged(undefined);
  };

  return (
    <>
      <Button
        icon="comment"
        className="wide-only"
        title="Send the pull request's new comments and failed checks as the next prompt"
        busy={reviewing.isBusy}
        onClick={() => reviewing.run(() => addressReview().catch(toastFailure))}
      >
        Address review
      </Button>
      <Button tone="primary" icon="publish" onClick={() => setAsked(checkpoint)}>
        Publish
      </Button>
      {asked && (
        <FormDialog title={`Publish ${referenceTo(asked)}`} verb="Publish" onClose={close} onSubmit={publish}>
          <Field label="Branch" hint={`By default, the one that it last published to, or cairn/${id}`}>
            <input name="branch" autoCapitalize="none" />
          </Field>
          <Check name="pull" label="Open a draft pull request" defaultChecked />
          <Field label="Its title" hint="By default, the start of the first prompt">
            <input name="title" />
          </Field>
          {diverged && <Merge branch={diverged.branch} onMerged={close} />}
        </FormDialog>
      )}
      {published && (
        <Dialog title="Published" onClose={() => setPublished(undefined)}>
          <p>
            <code>{published.branch}</code> is now at <code>{published.commit.slice(0, 10)}</code>.
          </p>
          {published.pullRequest && (
            <p>
              <Outside href={published.pullRequest.url}>Open pull request #{published.pullRequest.number}</Outside>
            </p>
          )}
        </Dialog>
      )}
    </>
  );
}

function Merge({ branch, onMerged }: { branch: string; onMerged: () => void }) {
  const [{ id, owner, reload }, action] = [useSession(), useAction()];
  const merge = async () => {
    const { conflicts } = await call("MergeBranch", { session: id, branch }, { owner });
    if (conflicts.length === 0) toast("Merged. Look the changes over, and publish again.");
    else
      toastFailure(
        new Error(
          `merged, with conflicts in ${conflicts.slice(0, 5).map(pathText).join(", ")}; ask the agent to resolve them`,
        ),
      );
    reload();
    onMerged();
  };
  return (
    <>
      <Button icon="fork" busy={action.isBusy} onClick={() => action.run(merge)}>
        Merge the branch into this session
      </Button>
      <Problem error={action.error} />
    </>
  );
}
