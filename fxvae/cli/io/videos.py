"""The frames of a video file, through FFmpeg's filters, as its player shows them."""

from __future__ import annotations

import itertools
import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import av
import numpy as np
import torch
from av.container import InputContainer
from av.filter import Graph
from torch import Tensor

from fxvae.errors import InputError

# FFmpeg's numbers for matrices, ranges and transfer curves.
_BT709, _UNSPECIFIED, _BT601 = 1, 2, 6
_FULL_RANGE = 2
_HDR_CURVES = (16, 18)  # PQ and HLG.
#: WebM keeps alpha beside the picture, where FFmpeg's own decoders do not look.
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}
_QUARTER_TURNS = {
    0: [],
    90: [("transpose", "clock")],
    180: [("hflip", ""), ("vflip", "")],
    270: [("transpose", "cclock")],
}


def main_stream(path: Path, container: InputContainer) -> av.VideoStream:
    """Return the stream that a player would show, which a cover picture is not."""
    stream = container.streams.best("video")
    if not isinstance(stream, av.VideoStream):
        raise InputError("it has no video stream")
    if "mp4" in container.format.name and (missing := _missing_bytes(path)):
        raise InputError(f"it is truncated by {missing} bytes")
    return stream


def shown_width(stream: av.VideoStream, width: int) -> int:
    """Return the width in square pixels."""
    return max(1, round(width * (stream.sample_aspect_ratio or 1)))


def rgba_frames(container: InputContainer, stream: av.VideoStream) -> Iterator[Tensor]:
    """Yield each frame as [4, H, W] in [0, 1]."""
    previous = graph = None
    for frame, tagged in _decoded(container, stream):
        chain = _Chain.of(stream, frame, tagged)
        if graph is None or chain != previous:
            previous, graph = chain, chain.build()
        frame.colorspace, frame.color_range = chain.matrix, chain.range
        graph.vpush(frame)
        levels = graph.vpull().to_ndarray()
        white = 256**levels.itemsize - 1
        yield torch.from_numpy(levels.astype(np.float32) / white).permute(2, 0, 1)


@dataclass(frozen=True)
class _Chain:
    """The filters that take one kind of frame to upright RGBA with square pixels."""

    size: str
    format: str
    matrix: int
    range: int
    filters: list[tuple[str, str]]

    @staticmethod
    def of(stream: av.VideoStream, frame: av.VideoFrame, tagged: av.VideoFrame) -> _Chain:
        scale = f"{shown_width(stream, frame.width)}:{frame.height}"
        scale += ":flags=bicubic+accurate_rnd+full_chroma_int"
        curve, primaries = stream.codec_context.color_trc, stream.codec_context.color_primaries
        if curve in _HDR_CURVES:
            scale += ":out_primaries=bt709:out_transfer=bt709:intent=perceptual"
        else:
            curve = primaries = _UNSPECIFIED
        is_deep = frame.format.components[0].bits > 8
        filters = [
            ("setparams", f"color_trc={curve}:color_primaries={primaries}"),
            ("scale", scale),
            ("format", "rgba64le" if is_deep else "rgba"),
            *_upright(tagged),
            ("copy", ""),  # A flip leaves the rows in memory backwards.
        ]
        size = f"{frame.width}x{frame.height}"
        return _Chain(size, frame.format.name, _matrix(tagged), tagged.color_range, filters)

    def build(self) -> Graph:
        graph = Graph()
        source = f"video_size={self.size}:pix_fmt={self.format}:time_base=1"
        source += f":colorspace={self.matrix}:range={self.range}"
        steps = [("buffer", source), *self.filters, ("buffersink", "")]
        graph.link_nodes(*(graph.add(name, settings) for name, settings in steps))
        graph.configure()
        return graph


def _matrix(frame: av.VideoFrame) -> int:
    """Return the frame's colour matrix. Players guess a missing one from the size."""
    if frame.colorspace != _UNSPECIFIED or frame.format.is_rgb or frame.format.has_palette:
        return frame.colorspace
    is_hd = frame.height > 576 or frame.width >= 1280
    return _BT709 if is_hd and frame.color_range != _FULL_RANGE else _BT601


def _upright(frame: av.VideoFrame) -> list[tuple[str, str]]:
    """Return the filters for the display matrix, by which phones turn and mirror a clip."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return []
    # It takes (x, y) to (ax + cy, bx + dy), with y downwards. A mirroring one is a vertical flip
    # and then a turn. Either way the x axis goes to (a, b), which gives the clockwise angle.
    a, b, _, c, d, *_ = struct.unpack("9i", bytes(matrix))
    flip = [("vflip", "")] if a * d < b * c else []
    degrees = round(math.degrees(math.atan2(b, a))) % 360
    return flip + _QUARTER_TURNS.get(degrees, [("rotate", f"{degrees}*PI/180")])


def _decoded(
    container: InputContainer, stream: av.VideoStream
) -> Iterator[tuple[av.VideoFrame, av.VideoFrame]]:
    """Yield each frame twice: with all of its planes, and with all of the container's tags."""
    packets = _packets(container, stream)
    has_alpha = {key.lower(): x for key, x in stream.metadata.items()}.get("alpha_mode") == "1"
    if not (has_alpha and stream.codec_context.name in _ALPHA_DECODERS):
        return ((frame, frame) for packet in packets for frame in stream.decode(packet))
    decoder = av.CodecContext.create(_ALPHA_DECODERS[stream.codec_context.name], "r")
    assert isinstance(decoder, av.VideoCodecContext)
    first, second = itertools.tee(packets)
    whole = itertools.chain.from_iterable(map(decoder.decode, first))
    return zip(whole, itertools.chain.from_iterable(map(stream.decode, second)), strict=True)


def _packets(container: InputContainer, stream: av.VideoStream) -> Iterator[av.Packet[Any]]:
    """Yield the stream's packets. FFmpeg takes a cut between two for the end, so look for one."""
    packets, seconds = 0, 0.0
    for packet in container.demux():
        if packet.pts is not None and packet.time_base:
            seconds = max(seconds, float((packet.pts + (packet.duration or 0)) * packet.time_base))
        if packet.stream.index == stream.index:
            if packet.is_corrupt:
                raise InputError("it is truncated or damaged")
            packets += packet.size > 0
            yield packet
    # Other containers only estimate their length.
    stated = (container.duration or 0) / av.time_base
    slack = max(0.1, 1.5 * seconds / max(packets, 1))  # The last frame may state no duration.
    if "matroska" in container.format.name and seconds + slack < stated:
        raise InputError(f"it is truncated after {seconds:.1f} of {stated:.1f} seconds")


def _missing_bytes(path: Path) -> int:
    """Return how far the samples of an MP4 or a MOV file reach past its end.

    Counting frames would not tell, as a clip that was trimmed states more than it plays.
    """
    start, end = 0, path.stat().st_size
    with path.open("rb") as file:
        while start < end:
            # A box begins with its size and its kind. A size of 1 says that 64 bits follow.
            file.seek(start)
            size, kind = int.from_bytes(file.read(4)), file.read(4)
            if size == 1:
                size = int.from_bytes(file.read(8))
            if size < 8:  # The last box need not state its size.
                break
            start += size
            if kind == b"mdat" and start > end:
                return start - end
    return 0
