"""Simulated workflow engines. They share one event loop, and differ in who places the tasks."""
