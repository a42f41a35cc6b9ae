"""Support code for the chapters: scales, cached runs, recorded results, figures and listings."""

from nmt_core.course import plots
from nmt_core.course.chapter import Chapter
from nmt_core.course.display import note, show_source, table

__all__ = ["Chapter", "note", "plots", "show_source", "table"]
