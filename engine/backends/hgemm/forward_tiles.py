"""These tiles compete with `WGMMA_TILES` in a forward pass's lone, aligned GEMMs.

Of some 500 that were raced on shapes from `benchmarks/drawn_shapes.py`, they are the ones that won or came close.
"""

from engine.backends.hgemm.wgmma_tiles import ALONG_A, ALONG_B, WgmmaTile

FORWARD_TILES = (
    # These hide their epilogues. Swapped, they cut any number of tokens into even parts, also under a gate.
    *(WgmmaTile(128, b, "pingpong", ALONG_A) for b in (96, 144, 208)),
    *(WgmmaTile(128, b, "pingpong", ALONG_B) for b in (96, 144, 160, 176, 208)),
    *(WgmmaTile(128, b, "pingpong", ALONG_A, swapped=True) for b in (112, *range(128, 209, 8))),
    *(WgmmaTile(128, b, "pingpong", ALONG_B, swapped=True) for b in (96, 104, *range(128, 193, 8), 208)),
    *(WgmmaTile(192, b, "pingpong", ALONG_B) for b in (96, 112, 128)),
    # Many widths and token counts are multiples of 192.
    *(WgmmaTile(192, b, "trio", ALONG_A) for b in (64, 96, 128, 144, 160, 192)),
    *(WgmmaTile(192, b, "trio", ALONG_B) for b in (112, 144, 160)),
    *(WgmmaTile(192, b, "trio", ALONG_B, swapped=True) for b in (80, 144, 160, 192)),
    # These fill gaps among the large tiles. A cluster along the other side suits an odd number of tiles.
    *(WgmmaTile(128, b, "pair", ALONG_A, swapped=True) for b in (216, 232, 248, 256)),
    *(WgmmaTile(128, b, "pair", ALONG_B, swapped=True) for b in (128, 136, 144, 152, 184, 192, 224, 256)),
    WgmmaTile(128, 64, "pair", ALONG_A),
    *(WgmmaTile(128, b, "pair", ALONG_B) for b in (192, 208, 256)),
    *(WgmmaTile(256, b, "pair", ALONG_A, swapped=True) for b in (112, 152)),
    *(WgmmaTile(256, b, "pair", ALONG_B, swapped=True) for b in (104, 152)),
    WgmmaTile(256, 192, "pair", ALONG_A),
    # In one wave of small tiles L2 is the limit, so blocks share more, or split k.
    *(WgmmaTile(128, b, "pair", (2, 2), swapped=True) for b in (96, 144)),
    WgmmaTile(128, 96, "pair", (2, 2)),
    *(WgmmaTile(128, b, "pair", (4, 1), swapped=True) for b in (136, 176)),
    *(WgmmaTile(64, b, "solo", (4, 2)) for b in (96, 112, 128, 144, 160, 224)),
    *(WgmmaTile(64, b, "solo", (4, 2), swapped=True) for b in (128, 144, 160)),
    *(WgmmaTile(64, b, "solo", ALONG_A) for b in (64, 96)),
    *(WgmmaTile(64, b, "solo", ALONG_A, swapped=True) for b in (112, 128, 144, 160)),
    *(WgmmaTile(64, b, "solo", ALONG_B, swapped=True) for b in (64, 80, 144)),
    WgmmaTile(128, 144, "pair", ALONG_A, swapped=True, splits=2),
    WgmmaTile(128, 144, "pair", swapped=True, splits=4),
    WgmmaTile(128, 80, "pair", splits=4),
    # These leave room on the SM for the next kernel to start.
    *(WgmmaTile(64, b, "solo", blocks_per_sm=2) for b in (48, 96)),
    WgmmaTile(64, 48, "solo", swapped=True, blocks_per_sm=2),
)
