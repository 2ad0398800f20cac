"""Products over groups of tokens whose lengths only the device knows, as experts (MoE) have.

The groups are a batch. `statement` checks a call, `matrices` has the operands that end where a
group does, `schedules` deals out the tiles, and `running` chooses a plan as for any other batch.
"""
