"""The flags that say how to read one data set."""

from dataclasses import dataclass

from trl_ext.data.examples import guess_task
from trl_ext.data.sources import Source, load_dataset
from trl_ext.errors import InputError, did_you_mean, logger
from trl_ext.options import option

TASKS = ("sft", "preference", "unpaired", "prompt", "text")


@dataclass
class Reading:
    task: str | None = option(None, f"One of {', '.join(TASKS)}. Guessed from the columns if absent.")
    columns: str | None = option(None, "Which of your columns is which field: prompt=Frage,chosen=Gut.")
    as_chat: bool = option(False, "Read plain prompts and answers as user and assistant turns.")
    split: str | None = option(None, "The split of a folder or a Hub data set, or the sheet of a workbook.")
    dataset_config: str | None = option(None, "The configuration of a Hub data set.")
    streaming: bool = option(False, "Read a Hub data set without downloading it first.")
    sample_by: str | None = option(None, "What makes a row in a text file: line, paragraph or document.")
    allow_media_urls: bool = option(False, "Fetch the images and clips that rows give as URLs.")
    encoding: str | None = option(None, "Of text files that are not UTF-8, such as cp1250. None detects it.")

    def open(self, name: str) -> tuple[Source, str]:
        if self.task not in (None, *TASKS):
            raise InputError(f"`--task` must be one of {', '.join(TASKS)}.{did_you_mean(str(self.task), TASKS)}")
        source = load_dataset(
            name,
            config=self.dataset_config,
            split=self.split,
            streaming=self.streaming,
            columns=self.columns,
            as_chat=self.as_chat,
            sample_by=self.sample_by,
            allow_media_urls=self.allow_media_urls,
            encoding=self.encoding,
        )
        task = self.task
        if task is None:
            task = guess_task(source)
            logger.info(f"Reading {name} as `--task {task}`.")
        return source, task
