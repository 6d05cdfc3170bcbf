"""Variations of the real worker, for --worker-cls."""

import os
from dataclasses import replace
from importlib import import_module
from pathlib import Path

from adapter_commons.identity.adapter import Kind
from adapter_server.engine.vllm_worker import AdapterWorker


class RigWorker(AdapterWorker):
    """Makes sure that a rig runs what a GPU would. It notes each new mapping of LoRAs in a file."""

    def load_model(self, *args, **kwargs):
        assert hasattr(self.model_runner, "req_states"), "this is not the V2 runner"
        assert self.scheduler_config.async_scheduling
        if os.environ["RIG_GPU_LORA"]:
            import_module("tests.support.rig_experts").install()
        super().load_model(*args, **kwargs)
        (kernels,) = set(self._loras.manager.punica_wrapper_mapping.values())
        assert (type(kernels).__name__ == "PunicaWrapperGPU") == bool(os.environ["RIG_GPU_LORA"])
        update = kernels.update_metadata

        def update_and_note(*args):
            with Path(os.environ["MAPPINGS"]).open("a") as file:
                file.write(".")
            update(*args)

        kernels.update_metadata = update_and_note


class BrokenWorker(AdapterWorker):
    """Has the fault that `FAULT` or `break_only` names. Most show only beside another request."""

    fault = None

    def break_only(self, fault):
        self.fault = fault

    def load_model(self, *args, **kwargs):
        super().load_model(*args, **kwargs)
        self.fault = os.environ.get("FAULT")
        writer, kernel = self._holders.get(Kind.PREFIX), self._loras.wrapper.kernel
        step, plan = self._steps.step, kernel.plan

        def misplaced(segment):
            is_classifier = self.fault == Kind.CLASSIFIER and self.fault in segment.stamps
            if self.fault == "head" or is_classifier:
                return replace(segment, sampled=range(1))
            if self.fault not in segment.stamps or not segment.rows.start:
                return segment
            # A soft prompt goes to the batch's first rows. The others go to the neighbour's.
            count = len(segment.rows) if self.fault == Kind.SOFT_PROMPT else segment.rows.start
            return replace(segment, rows=range(count))

        def misplacing_step(*batch):
            found = step(*batch)
            return replace(found, segments=[*map(misplaced, found.segments)])

        def leaking_plan(ids, loras):
            plan([max(ids)] * len(ids) if self.fault == "leak" else ids, loras)

        scaling = self._loras.scales.scaling
        plan_scales = scaling.plan
        scaling.plan = lambda ids: plan_scales(ids[::-1] if self.fault == "scales" else ids)
        self._steps.step, kernel.plan = misplacing_step, leaking_plan
        if writer:
            keep = writer.keep
            writer.keep = lambda digest, entries: keep(
                digest, entries.flip(2) if self.fault == "swap" else entries
            )


class CrampedWorker(AdapterWorker):
    """Has no memory for the activations of more than 100 tokens."""

    def _embed(self, job, placeholders):
        if len(job.token_ids) > 100:
            raise MemoryError
        return super()._embed(job, placeholders)


def _reporting(method):
    def call_and_report(self, *args):
        method(self, *args)
        self._report()

    return call_and_report


class ReportingWorker(CrampedWorker):
    """Keeps the digests that its rank holds in a file. The first rank cannot load 7 rows."""

    load_adapter = _reporting(AdapterWorker.load_adapter)
    drop_adapter = _reporting(AdapterWorker.drop_adapter)
    add_lora = _reporting(AdapterWorker.add_lora)
    remove_lora = _reporting(AdapterWorker.remove_lora)

    def load_model(self, *args, **kwargs):
        super().load_model(*args, **kwargs)
        cache = self._holders[Kind.SOFT_PROMPT].cache
        load = cache.load

        def load_unless_cursed(digest, rows):
            if len(rows) == 7 and self.rank == 0:
                raise MemoryError
            load(digest, rows)

        cache.load = load_unless_cursed

    def _embed(self, job, placeholders):
        """With 13 tokens, the first rank alone fails, in the middle of the pass."""
        if len(job.token_ids) == 13 and self.rank == 0:

            def fail(*_):
                hook.remove()
                raise MemoryError

            hook = self.get_model().model.layers[1].register_forward_pre_hook(fail)
        return super()._embed(job, placeholders)

    def _report(self):
        holders, loras = self._holders, self._loras
        held = [*holders[Kind.SOFT_PROMPT].cache.host, *holders[Kind.PREFIX].host]
        held += holders[Kind.EMBEDDING].report().digests
        held += [loras._digests.get(lora_id, "") for lora_id in loras.manager.list_adapters()]
        Path(os.environ["RANK_REPORTS"], str(os.getpid())).write_text(" ".join(held))


class UnmendedWorker(AdapterWorker):
    """Has the faults of vLLM's layers that `tests/support/old_faults.py` puts back."""

    def load_model(self, *args, **kwargs):
        mends = import_module("adapter_server.bridge.worker.cpu.mends")
        layout = import_module("adapter_server.bridge.worker.lora.layout")
        mends.flatten_rotary_inputs, layout._keys_that_are_values = lambda: None, lambda *_: []
        super().load_model(*args, **kwargs)

    def unread_weights(self):
        return []
