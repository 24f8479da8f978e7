"""Contrasts: the comparisons of a table, each as a weighted sum of row means."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import combinations, product
from math import prod

Contrast = Mapping[str, float]  # row name -> weight
Setting = tuple[str, str]  # factor, level
RowLevels = Mapping[str, Mapping[str, str]]  # row name -> factor -> level
Baselines = Mapping[str, str]  # factor -> level


def difference(row: str, reference: str) -> Contrast:
    """Return the contrast `row` minus `reference`."""
    if row == reference:
        raise ValueError(f"'{row}' cannot be its own reference")
    return {row: 1.0, reference: -1.0}


def build_main_effects(row_levels: RowLevels, baselines: Baselines) -> dict[Setting, Contrast]:
    """Return each level's contrast with its factor's baseline, averaged over the other factors."""
    return {
        settings[0]: contrast for settings, contrast in _iterate_effects(row_levels, baselines, 1)
    }


def build_interactions(
    row_levels: RowLevels, baselines: Baselines
) -> dict[tuple[Setting, Setting], Contrast]:
    """Return the interactions: the joint effect of two levels minus their separate effects."""
    return {
        (settings[0], settings[1]): contrast
        for settings, contrast in _iterate_effects(row_levels, baselines, 2)
    }


def _iterate_effects(
    row_levels: RowLevels, baselines: Baselines, order: int
) -> Iterator[tuple[tuple[Setting, ...], Contrast]]:
    """Yield the settings and the contrast of each effect that involves `order` factors."""
    for factors in combinations(baselines, order):
        # A block holds the rows that differ only in these factors.
        blocks: dict[tuple[str, ...], dict[tuple[str, ...], str]] = defaultdict(dict)
        for row, cell in row_levels.items():
            other_levels = tuple(cell[factor] for factor in baselines if factor not in factors)
            blocks[other_levels][tuple(cell[factor] for factor in factors)] = row
        baseline_levels = [baselines[factor] for factor in factors]
        for levels in dict.fromkeys(
            tuple(cell[factor] for factor in factors) for cell in row_levels.values()
        ):
            factor_signs = [
                {level: 1, baseline_level: -1}
                for level, baseline_level in zip(levels, baseline_levels, strict=True)
            ]
            if any(len(level_signs) == 1 for level_signs in factor_signs):
                continue
            signs = {
                corner: prod(
                    level_signs[level]
                    for level_signs, level in zip(factor_signs, corner, strict=True)
                )
                for corner in product(*factor_signs)
            }
            # An incomplete block would confound the effect with those of the other factors.
            if complete_blocks := [
                block for block in blocks.values() if signs.keys() <= block.keys()
            ]:
                contrast = {
                    block[corner]: signs[corner] / len(complete_blocks)
                    for block in complete_blocks
                    for corner in signs
                }
                yield tuple(zip(factors, levels, strict=True)), contrast
