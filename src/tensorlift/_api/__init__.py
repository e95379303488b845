"""The native API: joins storage, plan, framework and pump."""
