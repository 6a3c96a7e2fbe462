"""Under `auto`, an accelerator leaves small new work to the host."""

from support import run_python


def test_small_work_costs_no_compile_and_large_work_stays_on_the_device():
    program = """
        import torch, torch_xlaplugin as xla
        from torch_xlaplugin.debug import metrics

        def total(name):
            return (metrics.metric_data(name) or [0, 0])[1]

        def moved():
            compiles = metrics.counter_value("UncachedCompile")
            found = compiles, total("OutboundData"), total("InboundData")
            metrics.clear_all()
            return found

        # Editing a batch that has just been uploaded needs neither a program nor a transfer.
        for length in range(3, 9):
            ids = torch.arange(length).to("xla")
            assert ids[ids > 1].cumsum(0).tolist() == torch.arange(2, length).cumsum(0).tolist()
        assert metrics.counter_value("CallOnHost") == 18
        assert moved() == (None, 0, 0)

        # A large result or operand is never the host's, and neither is what follows from it.
        weight = torch.ones(1024, 1024, device="xla")
        logits = torch.ones(2, 1024).to("xla") @ weight
        xla.sync(wait=True)
        assert not metrics.counter_value("CallOnHost")
        assert moved() == (1, 2 * 1024 * 4, 0)

        # A small graph fetches the small values that it reads, once.
        assert logits.max().item() == 1024 and logits.sum(0)[5].item() == 2048
        assert moved() == (None, 0, 2 * 1024 * 4)

        # One that keeps holding up a busy device gets a program.
        for _ in range(12):
            logits = logits @ weight / 1024
            xla.sync()
            least = logits.min()
            xla.sync()
        assert least.item() == 1024 and moved()[0] == 2

        torch.use_deterministic_algorithms(True)
        assert torch.ones(3).to("xla").sum().item() == 3
        assert not metrics.counter_value("CallOnHost") and moved()[0] == 1
    """
    run_python(program, XLA_EMULATE="cuda", PJRT_DEVICE="cuda", XLA_EXECUTION="auto")


def test_the_first_step_has_the_program_of_the_later_ones_although_its_state_is_on_the_host():
    program = """
        import torch, torch_xlaplugin as xla
        from torch import nn
        from torch_xlaplugin.amp import GradScaler, syncfree
        from torch_xlaplugin.debug import metrics

        for make in syncfree.AdamW, lambda p: torch.optim.AdamW(p, fused=True), syncfree.SGD:
            model = nn.Sequential(nn.Linear(512, 1024), nn.BatchNorm1d(1024), nn.Linear(1024, 2))
            optimizer, scaler = make(model.to("xla").parameters()), GradScaler()
            metrics.clear_all()
            for _ in range(3):
                with torch.autocast("xla", torch.float16):
                    loss = model(torch.randn(8, 512).to("xla")).float().square().mean()
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
                xla.sync(wait=True)
            assert metrics.counter_value("UncachedCompile") == 1, optimizer
    """
    run_python(program, XLA_EMULATE="cuda", PJRT_DEVICE="cuda", XLA_EXECUTION="auto")
