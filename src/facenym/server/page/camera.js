// Opening and closing the camera.

import { UserError } from "./api.js";

const CAMERA_ERROR_MESSAGES = {
  NotAllowedError: "the browser has no permission to use the camera; allow it in the site's settings",
  NotFoundError: "no camera was found",
};

export async function openCamera() {
  if (!navigator.mediaDevices) throw new UserError("a browser allows camera access only over HTTPS or on localhost");
  try {
    return await navigator.mediaDevices.getUserMedia({ video: { width: 640, height: 480 } });
  } catch (error) {
    throw new UserError(CAMERA_ERROR_MESSAGES[error.name] ?? "the camera cannot be started; another program may be using it");
  }
}

export const closeCamera = (camera) => camera?.getTracks().forEach((track) => track.stop());
