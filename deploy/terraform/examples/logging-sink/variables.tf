variable "project_id" {
  description = "An existing project with billing."
  type        = string
}

variable "region" {
  description = "Where the service runs."
  type        = string
}

variable "image" {
  description = "The pushweir image."
  type        = string
}

variable "log_filter" {
  description = "The entries to export, in the Logging query language."
  type        = string
  default     = "severity >= WARNING"
}

variable "sink_url" {
  description = "Where the entries are POSTed. If it logs to this project, leave its logs out with log_filter."
  type        = string
}

variable "sink_secret" {
  description = "An existing secret that holds the Authorization header for sink_url."
  type        = object({ secret = string, version = string })
  default     = null
}

variable "force_destroy" {
  description = "Apply with true before `destroy`, which then deletes the topics and all messages."
  type        = bool
  default     = false
}
