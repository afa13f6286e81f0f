"""The cases that the inference evaluator iterates over."""

from contextlib import nullcontext
from pathlib import Path

import pytest
from ignite.engine import Events
from monai.bundle import ConfigWorkflow

from bundles import UserError
from tests.utils.phantoms import create_2d_phantom, save_image


@pytest.mark.parametrize(("valid_count", "corrupt_count"), [(0, 2), (1, 0), (9, 0), (9, 2)])
def test_evaluator_processes_each_pending_case_once(valid_count, corrupt_count, tiny_bundles):
    for seed in range(valid_count):
        save_image(f"images/{seed}.png", create_2d_phantom(seed)[0])
    for index in range(corrupt_count):
        save_image(f"images/{index}-corrupt.png", create_2d_phantom()[0]).write_text("corrupt")
    workflow = ConfigWorkflow(str(tiny_bundles["busi"] / "configs/inference.json"), dataset_dir="images")
    processed_items = []
    evaluator = None

    def count_processed_cases():
        nonlocal evaluator
        if corrupt_count or evaluator is None:  # ignite cannot rerun an engine that has raised an error
            workflow.initialize()
            evaluator = workflow.parser.get_parsed_content("evaluator")
            evaluator.on(Events.ITERATION_COMPLETED)(lambda engine: processed_items.extend(engine.state.batch))
        processed_items.clear()
        message = f"{corrupt_count} of {valid_count + corrupt_count} cases failed"
        with pytest.raises(UserError, match=message) if corrupt_count else nullcontext():
            evaluator.run()
        assert len(list(Path("segmentations").glob("*_seg.png"))) == valid_count
        return len(processed_items)

    assert count_processed_cases() == valid_count
    assert count_processed_cases() == 0
    Path("segmentations/0_seg.png").unlink(missing_ok=True)
    assert count_processed_cases() == min(valid_count, 1)
