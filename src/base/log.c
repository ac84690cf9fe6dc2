/* Formats log lines as text, as JSON or for the journal, and writes them. */
#include "base/log.h"

#include "base/error.h"
#include "base/text.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <time.h>

enum {
    LOG_TEXT_MAX = 2048,   /* keeps a line within the size that a pipe writes atomically */
    OUTPUT_LINE_MAX = 750, /* the same for output, of which each byte may be escaped as five */
    WRITE_TIMEOUT_MS = 20, /* for a slow reader; applied once per stall */
};

static struct {
    char source[128];
    enum { STYLE_BARE, STYLE_TEXT, STYLE_JOURNAL, STYLE_JSON } style;
    bool errors_only;
    unsigned long dropped;
    void (*sink)(int priority, const char *message);
} logger;

static bool is_stderr_journal()
{
    const char *journal_stream = getenv("JOURNAL_STREAM");
    struct stat status;
    if (!journal_stream || fstat(STDERR_FILENO, &status) < 0)
        return false;
    AUTO_FREE char *actual =
        format_string("%ju:%ju", (uintmax_t)status.st_dev, (uintmax_t)status.st_ino);
    return string_equal(journal_stream, actual);
}

void log_open(const char *source, bool errors_only, bool as_json)
{
    snprintf(logger.source, sizeof logger.source, "%s", source);
    logger.errors_only = errors_only;
    logger.style = as_json ? STYLE_JSON : is_stderr_journal() ? STYLE_JOURNAL : STYLE_TEXT;
    logger.dropped = 0;
    logger.sink = nullptr;
}

void log_redirect(void (*sink)(int priority, const char *message))
{
    logger.sink = sink;
}

int log_open_file(const char *path)
{
    /* O_NONBLOCK makes a FIFO without a reader fail instead of blocking. */
    AUTO_CLOSE int fd = open(path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC | O_NONBLOCK, 0666);
    if (fd < 0 || fcntl(fd, F_SETFL, O_APPEND) < 0 || dup2(fd, STDERR_FILENO) < 0)
        return fail("cannot open the log %s: %m", path);
    return 0;
}

void log_open_file_with_stdout(const char *path)
{
    if (log_open_file(path) == 0)
        dup2(STDERR_FILENO, STDOUT_FILENO);
}

static char *format_timestamp()
{
    struct timespec time;
    struct tm parts;
    char seconds[32];
    clock_gettime(CLOCK_REALTIME, &time);
    strftime(seconds, sizeof seconds, "%FT%T", gmtime_r(&time.tv_sec, &parts));
    return format_string("%s.%03ldZ", seconds, time.tv_nsec / 1000000);
}

static char *format_line(int priority, json_t *fields, const char *message)
{
    const char *level = priority == LOG_ERR ? "error" : priority == LOG_INFO ? "info" : "warning";
    AUTO_FREE char *text = escape_text(message);
    AUTO_FREE char *time = format_timestamp();
    if (logger.style == STYLE_BARE)
        return format_string("rpcstack: %s\n", text);
    if (logger.style == STYLE_JOURNAL)
        return format_string("<%d>%s: %s\n", priority, logger.source, text);
    if (logger.style == STYLE_TEXT)
        return format_string("%s %s %s: %s\n", time, level, logger.source, text);
    json_auto_t *record = json_pack("{ss ss ss? ss}", "time", time, "level", level, "source",
                                    logger.source, "message", text);
    json_object_update(record, fields);
    AUTO_FREE char *line = json_dumps(record, JSON_COMPACT | JSON_REAL_PRECISION(12));
    return format_string("%s\n", line ? line : "{}");
}

/*
 * Standard error is shared with other programs, so it cannot be made non-blocking. After poll()
 * alone, another writer could fill a pipe first; files and terminals do not support RWF_NOWAIT.
 * Fails with EAGAIN if the log is not writable within `timeout_ms`.
 */
static int write_to_log(const char *data, size_t size, int timeout_ms)
{
    ssize_t written =
        pwritev2(STDERR_FILENO, &(struct iovec){(char *)data, size}, 1, -1, RWF_NOWAIT);
    if (written < 0 && poll(&(struct pollfd){STDERR_FILENO, POLLOUT, 0}, 1, timeout_ms) != 1) {
        errno = EAGAIN;
        return -1;
    }
    written = MAX(written, 0);
    return write_all(STDERR_FILENO, data + written, size - (size_t)written);
}

static bool write_line(int priority, json_t *fields, const char *message)
{
    if (logger.sink) {
        logger.sink(priority, message);
        return true;
    }
    AUTO_FREE char *line = format_line(priority, fields, message);
    int timeout_ms = logger.style == STYLE_BARE ? -1 : logger.dropped ? 0 : WRITE_TIMEOUT_MS;
    return write_to_log(line, strlen(line), timeout_ms) == 0;
}

static char *format_output_record(const char *line, size_t size)
{
    char message[4 * OUTPUT_LINE_MAX + 1], *end = message;
    for (size_t i = 0; i < size; i++)
        end = line[i] ? mempcpy(end, line + i, 1) : stpcpy(end, "\\x00");
    *end = '\0';
    json_auto_t *fields = json_pack("{ss}", "stream", "output");
    return format_line(LOG_INFO, fields, message);
}

ssize_t log_write_output(const char *data, size_t size)
{
    if (logger.style != STYLE_JSON) {
        size = MIN(size, PIPE_BUF);
        return write_to_log(data, size, 0) < 0 && errno == EAGAIN ? -1 : (ssize_t)size;
    }
    const char *newline = memchr(data, '\n', MIN(size, OUTPUT_LINE_MAX + 1));
    if (!newline && size <= OUTPUT_LINE_MAX)
        return 0;
    size_t length = newline ? (size_t)(newline - data) : OUTPUT_LINE_MAX;
    for (int i = 0; !newline && i < 3 && is_utf8_continuation(data[length]); i++)
        length--; /* split a long line between UTF-8 characters */
    AUTO_FREE char *record = format_output_record(data, length);
    if (write_to_log(record, strlen(record), 0) < 0 && errno == EAGAIN)
        return -1;
    return (ssize_t)(length + (newline != nullptr));
}

void log_drop_output(const char *data, size_t size)
{
    for (size_t i = 0; i < size; i++)
        logger.dropped += data[i] == '\n';
}

void log_line(int priority, json_t *fields, const char *pattern, ...)
{
    json_auto_t *owned = fields;
    if (logger.errors_only && priority > LOG_ERR)
        return;
    int saved_errno = errno;
    char message[LOG_TEXT_MAX];
    va_list args;
    va_start(args, pattern);
    vsnprintf(message, sizeof message, pattern, args);
    va_end(args);

    if (logger.dropped) {
        AUTO_FREE char *notice = format_string(
            "%lu log lines were dropped because the log's reader stalled", logger.dropped);
        if (write_line(LOG_WARNING, nullptr, notice))
            logger.dropped = 0;
    }
    if (logger.dropped || !write_line(priority, owned, message))
        logger.dropped++;
    errno = saved_errno;
}
