"""What each release promised, and the files that it wrote. Never write a fixture again."""

from pathlib import Path

FIXTURES = Path(__file__).parent / "fixtures"
