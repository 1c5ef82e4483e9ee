"""Images of the arm from above. They are rendered without OpenGL, so they work on any machine."""

from __future__ import annotations

import math
import os

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from resim_envs.reacher import task
from resim_envs.reacher.model import Geometry
from resim_envs.reacher.parameters import GOAL_X, GOAL_Y, Parameters

SIZE = 480  # pixels
GOAL_COLOR = (214, 39, 40)
_OVERSAMPLING = 2
_MARGIN = 1.15
_BACKGROUND, _DISK, _ARM, _JOINT = (250, 250, 250), (228, 234, 241), (31, 96, 148), (17, 52, 82)
_FINGERTIP, _FINGERTIP_ON_GOAL = (255, 190, 60), (44, 190, 90)
_MAX_WINDOW_ENVS = 16


def compute_half_width(geometry: Geometry, parameters: Parameters) -> float:
    """Return the distance in metres from the shoulder, at the image's centre, to its edge."""
    return _MARGIN * max(geometry.upper_arm + geometry.forearm, parameters.goal_radius)


def render_state(state: task.Floats, geometry: Geometry, parameters: Parameters) -> NDArray[np.uint8]:
    """Render one env's state: the disk of the task's goals, the arm, and the goal at the size of its tolerance."""
    size = SIZE * _OVERSAMPLING
    scale = size / 2 / compute_half_width(geometry, parameters)
    image = Image.new("RGB", (size, size), _BACKGROUND)
    canvas = ImageDraw.Draw(image)

    def to_pixel(x: float, y: float) -> tuple[float, float]:
        return size / 2 + scale * x, size / 2 - scale * y

    shoulder, tip = to_pixel(0, 0), to_pixel(state[task.TIP_X], state[task.TIP_Y])
    elbow = to_pixel(geometry.upper_arm * state[task.COS_SHOULDER], geometry.upper_arm * state[task.SIN_SHOULDER])
    goal, radius = to_pixel(state[GOAL_X], state[GOAL_Y]), scale * geometry.radius
    offset = state[task.TIP_X] - state[GOAL_X], state[task.TIP_Y] - state[GOAL_Y]
    on_goal = task.compute_goal_reward(*offset, parameters.tolerance)[1]
    canvas.circle(shoulder, scale * parameters.goal_radius, _DISK)
    canvas.line([shoulder, elbow, tip], _ARM, round(2 * radius))
    canvas.circle(shoulder, radius, _JOINT)
    canvas.circle(elbow, radius, _JOINT)
    canvas.circle(tip, radius, _FINGERTIP_ON_GOAL if on_goal else _FINGERTIP)
    canvas.circle(goal, max(scale * parameters.tolerance, 2 * _OVERSAMPLING), GOAL_COLOR)
    return np.array(image.reduce(_OVERSAMPLING))


class Window:
    """A window that shows the first sub-environments side by side, in real time."""

    def __init__(self, seconds_per_step: float) -> None:
        os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
        import pygame

        self._pygame = pygame
        pygame.display.init()
        pygame.display.set_caption("SparseReacher")
        self._screen = pygame.display.set_mode((SIZE, SIZE))
        self._clock, self._rate = pygame.time.Clock(), 1 / seconds_per_step

    def show_images(self, images: list[NDArray[np.uint8]]) -> None:
        """Show the images, and wait until the next step is due."""
        pygame, images = self._pygame, images[:_MAX_WINDOW_ENVS]
        columns = math.ceil(math.sqrt(len(images)))
        side = SIZE // columns
        for k, image in enumerate(images):
            surface = pygame.transform.smoothscale(pygame.surfarray.make_surface(image.swapaxes(0, 1)), (side, side))
            self._screen.blit(surface, (k % columns * side, k // columns * side))
        pygame.event.pump()
        pygame.display.flip()
        self._clock.tick(self._rate)

    def close(self) -> None:
        """Close the window."""
        self._pygame.display.quit()
