// The sign-in and confirmation dialogs.

import { RefusedError, getCredentials, postCommand, signIn } from "./api.js";
import { getElement } from "./dom.js";

/** Show a dialog until `submit` succeeds, or the operator cancels. Resolves to which it was. */
function runDialog(id, submit) {
  const dialog = getElement(id);
  const [form, message, cancelButton, submitButton] = ["form", ".error", ".cancel", ".primary"].map(
    (selector) => dialog.querySelector(selector),
  );
  message.textContent = "";
  dialog.returnValue = "";
  cancelButton.onclick = () => dialog.close();
  // A request in flight cannot be withdrawn, so the dialog stays open until its result is known.
  dialog.oncancel = (event) => cancelButton.disabled && event.preventDefault();
  form.onsubmit = async (event) => {
    event.preventDefault();
    submitButton.disabled = cancelButton.disabled = true;
    try {
      await submit();
      dialog.close("done");
    } catch (error) {
      message.textContent =
        error instanceof RefusedError
          ? error.message
          : "The service did not answer. Check the present state before trying again.";
    } finally {
      submitButton.disabled = cancelButton.disabled = false;
    }
  };
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => resolve(dialog.returnValue === "done");
  });
}

export async function promptSignIn() {
  const [name, token] = ["name-input", "token-input"].map(getElement);
  const isSignedIn = await runDialog("sign-in-dialog", () =>
    signIn(name.value.trim(), token.value.trim()),
  );
  token.value = "";
  return isSignedIn;
}

/** Sign in if necessary, ask for confirmation, and post. Resolves to whether it was accepted. */
export async function confirmCommand({ title, text, path, body = {} }) {
  if (!getCredentials() && !(await promptSignIn())) return false;
  getElement("confirm-title").textContent = title;
  getElement("confirm-text").textContent = text;
  return runDialog("confirm-dialog", () => postCommand(path, body));
}
