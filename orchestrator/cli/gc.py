"""`detsweep gc`: removal of unneeded checkpoints from a store."""

import sys
from typing import Annotated

import typer

from orchestrator.cli import options
from orchestrator.cli.mlflow_commands import open_existing_store

_USE_DESCRIPTIONS = {
    "spare": "checkpoints that no run needs",
    "last": "checkpoints that a finished run would resume from, if it were extended",
    "unfinished": "checkpoints that an unfinished study would resume from",
    "recovery": "checkpoints that restore a run's damaged or missing weights",
    "living": "checkpoints that a running command needs",
    "abandoned": "partially written files",
}


def collect_garbage(
    store_location: options.StoreLocation = options.DEFAULT_STORE,
    yes: Annotated[
        bool, typer.Option("--yes", "-y", help="Remove the files without asking for confirmation.")
    ] = False,
    keep_last: Annotated[
        bool,
        typer.Option(
            "--keep-last",
            help="Keep the checkpoints that finished runs would resume from if they were extended.",
        ),
    ] = False,
    unfinished: Annotated[
        bool,
        typer.Option(
            "--unfinished",
            help="Also remove the checkpoints that stopped studies and failed runs resume from.",
        ),
    ] = False,
    as_json: options.AsJson = False,
) -> None:
    """List unneeded checkpoints, then remove them. Results and weights are never removed."""
    from rich.filesize import decimal

    from orchestrator.store import retention

    store = open_existing_store(store_location)
    removable_uses = {"spare", "abandoned"} | ({"unfinished"} if unfinished else set())
    removable_uses |= set() if keep_last else {"last"}

    def scan_store() -> tuple[list[retention.StoredFile], list[retention.StoredFile]]:
        checkpoints = retention.CheckpointInventory(store)
        files = [
            checkpoints.verify_use(f) if f.use in removable_uses else f for f in checkpoints.files
        ]
        files += retention.list_abandoned_files(store)
        return files, [file for file in files if file.use in removable_uses]

    all_files, removable_files = scan_store()
    if not as_json:
        for use, description in _USE_DESCRIPTIONS.items():
            if sizes := [file.size for file in all_files if file.use == use]:
                action = "remove" if use in removable_uses else "keep"
                print(f"{action:6} {decimal(sum(sizes)):>9}  {len(sizes):,} {description}")
    should_prompt = removable_files and not (yes or as_json) and sys.stdin.isatty()
    should_remove = yes or bool(should_prompt and typer.confirm("Remove them?"))
    if should_prompt and should_remove:  # another command may have started during the prompt
        confirmed_paths = {file.file.path for file in removable_files}
        removable_files = [file for file in scan_store()[1] if file.file.path in confirmed_paths]
    if should_remove:
        for file in removable_files:
            file.file.remove()
    if should_remove and unfinished:
        retention.unpin_stopped_studies(store)

    size = sum(file.size for file in removable_files)
    if as_json:
        files = [{"path": str(f.file), "bytes": f.size, "use": f.use} for f in removable_files]
        retained_bytes = sum(file.size for file in all_files) - size
        options.print_json(
            {"removed": should_remove, "bytes": size, "bytes_kept": retained_bytes, "files": files}
        )
    elif not removable_files:
        print("There is nothing to remove.")
    else:
        print(
            f"Freed {decimal(size)}."
            if should_remove
            else f"Nothing removed; --yes frees {decimal(size)}."
        )
